"""What `LLM` and `--local` stand on: the services on a private event loop, fed from ordinary code."""

"""What the methods of `LLM` are made of."""

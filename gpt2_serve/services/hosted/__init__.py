"""The models that transformers runs for the Embedder and the Pipeline, each loaded at its first call."""

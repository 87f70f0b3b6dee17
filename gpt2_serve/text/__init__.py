"""Text to ids and back: the vocabulary, encoding, chat templates and detokenizing. Imports no torch."""

"""Finds a model, says what it is, and reads its weights."""

"""Moved to gpt2_serve.engine.step."""

from gpt2_serve.engine.step import all_logits as all_logits

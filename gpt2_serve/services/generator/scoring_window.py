"""Moved to gpt2_serve.services.generator.outputs."""

from gpt2_serve.services.generator.outputs import ScoringWindow as ScoringWindow

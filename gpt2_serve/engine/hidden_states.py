"""Moved to gpt2_serve.engine.sequence."""

from gpt2_serve.engine.sequence import HiddenStates as HiddenStates

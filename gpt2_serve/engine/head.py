"""Moved to gpt2_serve.engine.model."""

from gpt2_serve.engine.model import SLICE_ROWS as SLICE_ROWS
from gpt2_serve.engine.model import fold_head as fold_head

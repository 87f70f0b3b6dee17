"""Moved to gpt2_serve.services.generator.outputs."""

from gpt2_serve.services.generator.outputs import GrammarFor as GrammarFor
from gpt2_serve.services.generator.outputs import choices_of as choices_of

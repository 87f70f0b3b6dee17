"""Moved to gpt2_serve.services.generator.grammars."""

from gpt2_serve.services.generator.grammars import GrammarProcessor as GrammarProcessor

"""The earlier path of `models.spec`, until its last importers have moved."""

from gpt2_serve.models.spec import GPT2_TOKENIZER, is_encoder, tokenizer_source

__all__ = ["GPT2_TOKENIZER", "is_encoder", "tokenizer_source"]

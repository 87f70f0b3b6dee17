"""A hosted model's tokenizer reads only as much of a long text as is needed."""

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from gpt2_serve.services.hosted.pretrained import LongInputs
from tests.prose import PROSE
from tests.text.kinds import CHINESE, WORDPIECES


@pytest.mark.parametrize("text", [PROSE * 52, CHINESE[:2] * 51_000], ids=["prose", "Chinese"])
def test_an_end_of_a_long_text_has_the_tokens_of_the_whole(text):
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(WORDPIECES)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inputs, ids = LongInputs(tokenizer), tokenizer.encode(text).ids
    start, end = (tokenizer.encode(inputs.enough_of(text, 512, keep_end)).ids for keep_end in (False, True))
    assert (start, end) == (ids[: len(start)], ids[-len(end) :])
    assert all(
        512 < count < len(ids) / 4 for count in (len(start), len(end), inputs.fewest_tokens(text, 512))
    )

"""Attention's splits: a row has the same bits however they are shared, and in whatever order they end."""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from gpt2_serve.engine.batch import Batch, blocks_for
from gpt2_serve.engine.kernels.cuda.cards import Card, card_for
from gpt2_serve.engine.sizing import ATTENTION_SPLITS, MAX_SPLIT_TOKENS
from gpt2_serve.models.config import ModelConfig
from tests.cuda import DEVICE
from tests.cuda.stand_ins import kernels_here, stream_here, sum_in_order
from tests.engine.alibi import plain_attention

pytestmark = pytest.mark.triton

LENGTH, WIDTH = 1100, 24  # the first two splits have two tiles of keys
CONFIG = ModelConfig(n_positions=LENGTH, n_embd=WIDTH, n_head=2)
QKV = (2 * torch.randn(LENGTH, 3 * WIDTH, generator=torch.Generator().manual_seed(0))).half()
# Each is a sequence's rows in one step. They cross into a new split, and into a split's second tile.
SPANS = [range(5, 6), range(62, 66), range(1022, 1026), range(LENGTH - 1, LENGTH)]


@pytest.fixture
def attend(monkeypatch):
    """Gives a function from spans to their step and its work. The scratch starts as NaN."""
    sum_in_order(monkeypatch)
    kernels = kernels_here()
    empty, cache = kernels._empty, kernels.cache(CONFIG, blocks_for(LENGTH))
    kernels._empty = lambda *shape, **options: empty(*shape, **options).fill_(torch.nan)
    cache[:LENGTH] = QKV[:, WIDTH:].view(LENGTH, *cache.shape[1:])
    layer = kernels.attention(CONFIG, CONFIG.attention_scale(0))

    def prepare(spans, shares):
        monkeypatch.setattr(Card, "attention_shares", lambda *_: shares)
        rows, starts = np.concatenate(spans, dtype=np.int32), np.cumsum([0, *map(len, spans)], dtype=np.int32)
        tables = np.tile(np.arange(blocks_for(LENGTH), dtype=np.int32), (len(spans), 1))
        step, queries = kernels.prepare(Batch(rows, rows, starts, tables)), QKV[rows, :WIDTH].to(DEVICE)
        return step, lambda: layer(queries, step, cache)

    return prepare


def test_a_row_has_the_same_bits_with_any_number_of_programs_and_alone(attend):
    whole = attend(SPANS, 1)[1]()
    expected = plain_attention(QKV.double(), (0, 0), torch.tensor(np.concatenate(SPANS)))
    torch.testing.assert_close(whole.double().cpu(), expected, atol=4e-3, rtol=0)
    for shares in (3, ATTENTION_SPLITS):
        assert torch.equal(attend(SPANS, shares)[1](), whole)
    assert torch.equal(attend([[63], [64], [1023], [1024]], 5)[1](), whole[[2, 3, 6, 7]])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card chooses its own order")
def test_any_program_may_be_the_last_to_arrive(attend, monkeypatch):
    expected, place = attend(SPANS[1:3], 1)[1](), interpreter.interpreter_builder.set_grid_idx
    for order in ((2, 1, 0), (0, 2, 1)):
        monkeypatch.setattr(
            interpreter.interpreter_builder,
            "set_grid_idx",
            lambda x, y, z, order=order: place(x, y, order[z]),
        )
        assert torch.equal(attend(SPANS[1:3], 3)[1](), expected)


def test_a_replay_counts_afresh_as_its_sequence_grows_and_shrinks(attend):
    step, work = attend([[0]], ATTENTION_SPLITS)
    replay, found = stream_here().capture(work)
    attend([[0]], 1)  # so that `work` now has one program for each head
    for position in (200, 200, 70, 3, 400):
        step.positions.fill_(position)
        replay()
        assert torch.equal(found, work())


def test_one_stream_has_a_program_for_each_multiprocessor_and_a_large_step_stores_nothing():
    h100 = card_for((9, 0))
    assert 12 * h100.attention_shares(1, 12) >= h100.multiprocessors
    assert h100.attention_shares(16, 12) > 1  # the most that drafts make
    assert h100.attention_shares(MAX_SPLIT_TOKENS + 1, 1) == 1
    assert card_for((9, 4), amd=True).attention_shares(1, 12) == 1

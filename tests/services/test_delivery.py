"""When text is made and sent. The clock is the test's own, so nothing here depends on speed."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.services.generator import stream as stream_module
from gpt2_serve.services.generator.outputs import ChoiceOutput
from gpt2_serve.services.generator.stream import Delivery, FlushClock, Stream

PIECES = [b"a", b" b", b"\xf0\x9f", b"\x99", b"\x82", b"\xc3", b"\xa9", b"<end>"]
END = len(PIECES) - 1


class Pieces:
    """A vocabulary with split characters. It counts the times that it is read."""

    reads = 0

    def __getitem__(self, token):
        return self.join([token])

    def join(self, tokens):
        self.reads += 1
        return b"".join(PIECES[token] for token in tokens)


def choice_of(pieces, max_tokens, **options):
    sequence = Sequence([0], max_tokens, SamplingParams(**options), stop_ids=frozenset({END}))
    return ChoiceOutput(0, sequence, False, sequence.stop_ids, pieces)


def deliver(tokens, step_s, streams=1, shares_cores=False, incremental=True, **options):
    """Gives each stream one token a step. Returns the first's timed chunks, and the count of reads."""
    pieces, now, received = Pieces(), 0.0, []

    async def main():
        nonlocal now
        choices = [choice_of(pieces, len(tokens), **options) for _ in range(streams)]
        opened = [Stream(None, [choice], incremental) for choice in choices]
        opened[0].receive = lambda chunks, finished: received.extend((now, chunk) for chunk in chunks)
        sender = Delivery(FlushClock(shares_cores))
        sender.add(opened)
        for count, token in enumerate(tokens, 1):
            now += step_s
            for choice in choices:
                choice.sequence.tokens.append(token)
                if count == len(tokens):
                    choice.sequence.finish_reason = "stop" if token == END else "length"
            sender.after_step([choice.sequence for choice in choices])
            await asyncio.sleep(0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream_module, "time", SimpleNamespace(monotonic=lambda: now))
        asyncio.run(main())
    return received, pieces.reads


def gaps(received):
    return [later - earlier for (earlier, _), (later, _) in pairwise(received)]


def test_a_lone_reader_on_a_fast_device_sees_smooth_text():
    received, _ = deliver([0] * 64, step_s=0.0005)
    assert received[0][0] == 0.0005
    assert max(len(chunk.text) for _, chunk in received) <= 4


def test_a_lone_reader_of_a_large_model_gets_each_token():
    assert [chunk.text for _, chunk in deliver([0] * 20, step_s=0.005)[0]] == ["a"] * 20


@pytest.mark.parametrize(("streams", "hold_s"), [(10, 0.02), (50, 0.1), (256, 0.15)])
def test_more_streams_are_flushed_less_often_but_none_waits_past_the_limit(streams, hold_s):
    received, _ = deliver([0] * 200, step_s=0.002, streams=streams)
    assert gaps(received)[:-1] == pytest.approx([hold_s] * (len(received) - 2), abs=0.002)
    assert len(received) > 3


@pytest.mark.parametrize(("step_s", "hold_s"), [(0.001, 0.016), (0.03, 0.15)])
def test_on_a_cpu_messages_leave_the_cores_to_the_model(step_s, hold_s):
    received, _ = deliver([0] * 64, step_s, shares_cores=True)
    assert gaps(received)[:3] == pytest.approx([hold_s] * 3)


def test_under_load_the_loop_is_woken_once_for_many_answers_and_none_is_left_behind(monkeypatch):
    now, wakes = 0.0, []
    monkeypatch.setattr(stream_module, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(stream_module, "_receive", lambda messages: wakes.append((now, len(messages))))

    async def main():
        nonlocal now
        choices = [choice_of(Pieces(), 1) for _ in range(300)]
        sender = Delivery(FlushClock(shares_cores=False))
        sender.add([Stream(None, [choice], incremental=False) for choice in choices])
        for choice in choices:
            now += 0.001
            choice.sequence.tokens.append(0)
            choice.sequence.finish_reason = "length"
            sender.after_step([choice.sequence])
            await asyncio.sleep(0)

    asyncio.run(main())
    counts = [count for _, count in wakes]
    assert (sum(counts), counts[-20:]) == (300, [1] * 20)
    assert counts[1] >= 6
    assert max(gaps(wakes)) < 0.0071


def test_text_is_made_once_for_each_message():
    received, reads = deliver([0] * 200, step_s=0.01, shares_cores=True)
    assert reads == len(received) < 20
    received, reads = deliver([0] * 200, step_s=0.01, incremental=False)
    assert (len(received), reads) == (1, 2)  # the first token is read too, for the time that it took


@given(st.lists(st.integers(0, END - 1), min_size=1), st.booleans(), st.sampled_from([1e-4, 1e-3, 1.0]))
def test_text_made_in_bulk_equals_text_made_token_by_token(tokens, ends, step_s):
    expected = b"".join(PIECES[token] for token in tokens).decode(errors="replace")
    for options in ({}, {"stop": ("never",)}):
        received, _ = deliver(tokens + [END] * ends, step_s, **options)
        assert "".join(chunk.text for _, chunk in received) == expected
        assert sum(chunk.num_tokens for _, chunk in received) == len(tokens) + ends

"""Checks the graphs, and then overlap, on this card: each must give what the plainer way gives."""

import itertools
import uuid

from gpt2_serve.engine.adapter import Adapter
from gpt2_serve.engine.engine import Engine
from gpt2_serve.engine.kernels.cuda.checks import Mismatch, probe_adapter, probe_options, probe_sequence
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.sampling_params import SamplingParams

# cuBLAS may round a batch and the same one padded differently. That moves unlikely tokens the most.
CUBLAS_NATS = 0.1
CUBLAS_SHARE = 0.04  # of the log-probability itself


def check_graphs(engine: Engine, token_buckets: list[int], pick_buckets: list[int]) -> None:
    """Raises unless each graph, as padded as it can be, gives what eager steps give on inputs new to it."""
    graphs, exact = engine.graphs, engine.kernels.batch_invariant
    shapes = {(below + 1, min(below // 2 + 1, pick_buckets[-1])) for below in (0, *token_buckets[:-1])}
    shapes |= {(below + 1, below + 1) for below in pick_buckets[:-1]}
    adapters = None, engine.load_adapter(probe_adapter(engine.model.config))
    for adapter, (tokens, rows) in itertools.product(adapters, sorted(shapes)):
        engine.graphs = None
        expected = _generate(engine, tokens, rows, exact, adapter)
        engine.graphs = graphs
        name = f"a graph of {tokens} tokens and {rows} sequences"
        for found, wanted in zip(_generate(engine, tokens, rows, exact, adapter), expected, strict=True):
            _compare_tokens(name, found, wanted)
            for value, right in zip(_logprobs(found), _logprobs(wanted), strict=True):
                if not abs(value - right) <= (0 if exact else CUBLAS_NATS - CUBLAS_SHARE * right):
                    raise Mismatch(f"{name} gave the log-probability {value:.7g}, not {right:.7g}")


def check_overlap(engine: Engine) -> None:
    """Raises unless overlapped steps give the tokens that serial ones give. It leaves overlap on."""
    engine.overlap = False
    expected = _generate_with_arrivals(engine)
    engine.overlap = True
    for found, wanted in zip(_generate_with_arrivals(engine), expected, strict=True):
        _compare_tokens("overlapped steps", found, wanted)


def _compare_tokens(name: str, found: Sequence, wanted: Sequence) -> None:
    if found.error or wanted.error or found.tokens != wanted.tokens:
        raise Mismatch(
            f"{name} gave {found.error or found.generated}, not {wanted.error or wanted.generated}"
        )


def _logprobs(sequence: Sequence) -> list[float]:
    """Returns, at each position, the log-probabilities of the token and of the likeliest one."""
    return [value for score in sequence.scores.values() for value in (score.logprob, score.top[0][1])]


def _sequence(
    engine: Engine, row: int, length: int, new: int, sampling: SamplingParams, logprobs: int | None = None
) -> Sequence:
    """Makes a sequence with a cache salt of its own, so that all of its prompt is computed."""
    prompt = [(7 * row + i + 1) % engine.vocab_size for i in range(length)]
    salt = uuid.uuid4().hex
    return probe_sequence(
        prompt, new, sampling, engine.vocab_size, seed=row, logprobs=logprobs, cache_salt=salt
    )


def _generate(engine: Engine, tokens: int, rows: int, exact: bool, adapter: Adapter | None) -> list[Sequence]:
    """Generates after prompts with so many tokens in all, of which the first are the longest.

    Where bits may differ a sampled token might too, so a bias dictates it. Every other row has the adapter.
    """
    size, longest, sequences = engine.vocab_size, engine.model.config.n_positions - 2, []
    for row in range(rows):
        left = rows - row
        length = min(longest, tokens - left + 1, 2 * tokens // left + 20)
        tokens -= length
        forced = SamplingParams(logit_bias=(((row + 1) % size, 1e4),))
        sequences.append(_sequence(engine, row, length, 2, probe_options(row, size) if exact else forced, 1))
        sequences[-1].adapter = None if row % 2 else adapter
    engine.run(sequences)
    return sequences


def _generate_with_arrivals(engine: Engine) -> list[Sequence]:
    """Lets a sequence join at each step, so that every step's arrays differ from those before.

    One prompt is long, so that the host gets ahead of the device. All fit at once and end by their length,
    so the steps hold the same rows with overlap and without, and even cuBLAS gives the same bits.
    """
    context, sequences = engine.model.config.n_positions, []
    new = min(6, context // 2)
    shapes = [
        (3, new, 1.0),
        (min(context // 2, 400), new // 2, 1.0),
        (1, new, 1.0),
        (2, 2, 1.3),
        (5, new, 1.0),
    ]
    for row, (length, count, penalty) in enumerate(shapes[: engine.scheduler.max_rows]):
        sampling = SamplingParams(top_p=0.9, repetition_penalty=penalty)
        sequences.append(_sequence(engine, row, min(length, context - count), count, sampling))
        engine.add(sequences[-1:])
        engine.step()
    engine.run([])
    return sequences

"""Random weights of GPT-2's real shapes, on a real card."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.sampling_params import SamplingParams
from tests.cuda import DEVICE
from tests.models import all_logits, checkpoint_of, oracle_logits, random_ids

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")]


@pytest.fixture(
    scope="module", params=[{}, {"n_embd": 1600, "n_head": 25, "n_layer": 4}], ids=["small", "as wide as XL"]
)
def pair(request):
    torch.manual_seed(0)
    oracle = GPT2LMHeadModel(GPT2Config(**request.param)).eval()
    return oracle, load_engine(checkpoint_of(oracle), EngineOptions("cuda", gpus_per_replica=0.4))


def generate(engine, rows):
    sampling = SamplingParams(temperature=0.9, top_k=200, top_p=0.9, repetition_penalty=1.2)
    sequences = [
        Sequence(random_ids(3 + 7 * (i % 40), i, 50257), 5 + i % 20, sampling, i, logprobs=2) for i in rows
    ]
    engine.run(sequences)
    assert [sequence.error for sequence in sequences] == [None] * len(rows)
    return [
        (sequence.tokens, [score.logprob for score in sequence.scores.values()]) for sequence in sequences
    ]


def test_the_fastest_path_passes_its_checks(pair):
    _, engine = pair
    assert engine.warnings == ()
    assert engine.kernels.name.startswith("triton")
    assert engine.graphs is not None


def test_a_whole_context_matches_transformers(pair):
    oracle, engine = pair
    ids = random_ids(1024, vocab_size=50257)
    expected = oracle_logits(oracle, ids).double().log_softmax(dim=1)
    found = all_logits(engine.model, ids, cuts=[1000, 1023]).double().log_softmax(dim=1)
    assert (expected.exp() * (expected - found)).sum(dim=1).mean() < 1e-5


def test_a_row_has_the_same_bits_alone_and_in_a_crowd(pair):
    _, engine = pair
    if engine.kernels.name.endswith("cublas"):
        pytest.skip("this card makes no such promise")
    crowd = generate(engine, range(300))
    assert [generate(engine, [i])[0] for i in (0, 19, 299)] == [crowd[i] for i in (0, 19, 299)]


def test_a_decode_step_copies_to_the_host_once(pair):
    _, engine = pair
    engine.add([Sequence([1, 2], 3) for _ in range(3)])
    engine.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        engine.step()
    engine.run([])
    assert sum("DtoH" in event.name for event in profile.events()) == 1


def test_it_keeps_within_its_share_of_the_card(pair):
    generate(pair[1], range(256))
    assert torch.cuda.memory_allocated() < 0.4 * torch.cuda.mem_get_info()[1]

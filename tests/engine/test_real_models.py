"""The real GPT-2s on real text."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from gpt2_serve.engine.engine import Counters
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.kernels.reference import ReferenceKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine, weight_bytes
from gpt2_serve.models.file_versions import digest
from gpt2_serve.sampling_params import SamplingParams
from tests.accuracy import distance, odd_inputs, plant_outliers
from tests.conftest import GPT2
from tests.engine.adapters import with_peft
from tests.engine.disk_cache import cached
from tests.models import draft_itself, open_checkpoint, oracle_logits
from tests.oracle import checkpoint_of, load_oracle
from tests.prose import PROSE

DISTILLED = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def tokens(gpt2_vocabulary):
    """Prose, then Python's language reference: a rate of one in a thousand takes thousands to show."""
    return gpt2_vocabulary.tokenizer.encode(
        PROSE + topics["execmodel"] + topics["exceptions"] + topics["objects"]
    ).ids[:3072]


def logits_of(name, oracle):
    """Returns a function from tokens to transformers' logits. Its hidden states are computed once."""
    checkpoint = open_checkpoint(name)
    weights = digest((*checkpoint.files, checkpoint.files[0].parent / "config.json"))

    def logits(ids):
        key = weights, ids, transformers.__version__, torch.__version__
        data = cached(key, lambda: oracle.transformer(torch.tensor([ids]))[0].numpy().tobytes())
        return oracle.lm_head(torch.frombuffer(bytearray(data), dtype=torch.float32).view(len(ids), -1))

    return logits


@pytest.fixture(scope="module")
def gpt2_logits(gpt2_oracle):
    return logits_of(GPT2, gpt2_oracle)


def test_float32_log_probabilities_are_within_a_thousandth(kernels, gpt2_logits, tokens):
    assert distance(Model(open_checkpoint(GPT2), kernels), gpt2_logits, tokens[:512]).largest_error < 1e-3


@pytest.mark.parametrize(("precision", "most_kl"), [("float16", 1e-5), ("int16", 1.5e-6)])
@pytest.mark.parametrize("name", [GPT2, DISTILLED])
def test_sixteen_bits_are_close_to_transformers(name, precision, most_kl, tokens):
    assert len(tokens) == 3072
    oracle = logits_of(name, load_oracle(name))
    found = distance(Model(open_checkpoint(name), CpuKernels(precision)), oracle, tokens)
    assert found.mean_kl < most_kl
    assert found.same_top >= 0.999


def test_int8_is_close_to_transformers(gpt2_logits, tokens):
    found = distance(Model(open_checkpoint(GPT2), CpuKernels("int8")), gpt2_logits, tokens[:1536])
    assert found.mean_kl < 1.5e-3
    assert found.same_top >= 0.975
    assert abs(found.perplexity_change) < 0.005


def test_integers_hold_on_odd_text_and_beside_planted_outliers(tokens):
    oracle = load_oracle(DISTILLED)
    plant_outliers(oracle)
    inputs = {"prose": tokens, **odd_inputs(DISTILLED)}
    for precision, most_kl in {"int16": 1e-5, "int8": 3e-3}.items():
        model = Model(checkpoint_of(oracle), CpuKernels(precision))
        for name, ids in inputs.items():
            found = distance(model, lambda window: oracle(torch.tensor([window])).logits[0], ids[:128])
            assert found.mean_kl < most_kl, (precision, name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reference_kernels_hold_in_float16_arithmetic(device, gpt2_logits, tokens):
    model = Model(open_checkpoint(GPT2), ReferenceKernels(torch.device(device), "float16"))
    assert distance(model, gpt2_logits, tokens[:24]).mean_kl < 1e-5


def sampled_texts(engine, tokens, count, sampling, together=True):
    sequences = [Sequence(tokens[90 * i :][:16], 48, sampling, seed=i) for i in range(count)]
    for batch in [sequences] if together else [[each] for each in sequences]:
        engine.run(batch)
    return [sequence.generated for sequence in sequences]


def engine_in(precision):
    return build_engine(Model(open_checkpoint(GPT2), CpuKernels(precision)), EngineOptions())


def test_an_adapter_is_held_to_its_bases_bound(gpt2_oracle, tokens):
    engine, options = engine_in("int16"), {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    model, weights = with_peft(gpt2_oracle, engine.model.config, 0.03, **options)
    expected = oracle_logits(model, ids := tokens[:128])
    base, adapted = (
        distance(engine.model, lambda _: expected, ids, adapter=each).mean_kl
        for each in (None, engine.load_adapter(weights))
    )
    assert adapted < 1.5e-6 < 1e-2 < base


def test_most_seeds_give_the_same_text_in_the_default_precision_and_in_float32(tokens):
    ours, exact = (sampled_texts(engine_in(p), tokens, 32, SamplingParams()) for p in ("int16", "float32"))
    assert len(set(map(tuple, exact))) == 32
    assert sum(a == b for a, b in zip(ours, exact, strict=True)) >= 27


@pytest.mark.parametrize(("precision", "most_steps"), [("int16", 0.25), ("int8", 0.35)])
def test_the_models_copy_is_small_and_foretells_most_of_a_sampled_text(precision, most_steps, tokens):
    engine, sampling = engine_in(precision), SamplingParams(0.8, top_p=0.95)
    expected = sampled_texts(engine, tokens, 2, sampling)
    draft_itself(engine).counters = Counters()
    assert sampled_texts(engine, tokens, 2, sampling, together=False) == expected
    assert engine.counters.steps < most_steps * engine.counters.generated
    assert engine.self_draft.held_bytes < 0.55 * weight_bytes(engine.model.config, precision, "numba")

"""Digests of all that the CPU kernels compute for small models, whose weights are the same anywhere."""

import hashlib
from functools import partial

import numpy as np

from gpt2_serve.engine.kernels.cpu.host import TARGET
from gpt2_serve.engine.kernels.cpu.kernels import CpuKernels
from gpt2_serve.engine.model import Model
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, build_engine
from gpt2_serve.engine.step import all_logits
from gpt2_serve.models.checkpoint import Checkpoint
from gpt2_serve.models.config import ModelConfig
from gpt2_serve.models.formats.lora import AdapterWeights, Factors, Sizes
from gpt2_serve.sampling_params import SamplingParams

VOCABULARY, CONTEXT, WIDTH, INNER, LAYERS = 203, 170, 150, 333, 2
ALIBI = {"alibi_slopes": (0.25, 0.0625, 0.011, 0.0039, 0.7), "activation_function": "gelu"}


def noise(name, *shape):
    """Not a library's random numbers, which may change with its version or the processor."""
    integers = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * np.prod(shape)), "<i2")
    return (integers / 2**17).reshape(shape)


def adapter_weights(config, rank, targets=range(4 * LAYERS)):
    widths = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, INNER), (INNER, WIDTH)
    factors = {}
    for target in targets:
        inputs, outputs = widths[target % 4]
        down, up = noise(f"down {target}", rank, inputs), noise(f"up {target}", rank, outputs)
        factors[target] = Factors(down.astype(np.float32), up.astype(np.float32), 0.7)
    return AdapterWeights("golden", Sizes.of(config), factors)


def checkpoint(**options):
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    parts = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    parts |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, INNER), "mlp.c_proj": (INNER, WIDTH)}
    layers = {f"h.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}

    def weights(name):
        is_gain = "ln_" in name and name.endswith("weight")
        return (noise(name, *shapes[name]) + is_gain).astype(np.float32)

    sizes = {"vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_embd": WIDTH, "n_inner": INNER}
    config = ModelConfig(**sizes, n_head=5, n_layer=LAYERS, **options)
    return Checkpoint("golden", config, {name: partial(weights, name) for name in shapes})


def digests(precision, threads=2, target=TARGET, **config):
    """Returns a digest each of logits, of sampled tokens and their scores, of variances, and of adapters."""
    model = Model(checkpoint(**config), CpuKernels(precision, threads, target=target))
    # Steps of 140 rows, and then of every height that a tile has.
    logits = all_logits(model, [i * i % VOCABULARY for i in range(161)], [140, 141, 143, 146, 150, 155])
    options = [
        SamplingParams(0.9, top_p=0.9, repetition_penalty=1.2),
        SamplingParams(top_k=30, min_p=0.01),
        SamplingParams(0),
    ]
    sequences = [
        Sequence(list(range(n)), 20, options[n % 3], seed=n, logprobs=3, score_prompt=True, detailed=True)
        for n in range(1, 60, 7)
    ]
    engine = build_engine(model, EngineOptions())
    engine.run(sequences)
    results = [(s.tokens, sorted((at, score[:-1]) for at, score in s.scores.items())) for s in sequences]
    variances = [score.variance for s in sequences for score in s.scores.values()]
    parts = logits.tobytes(), repr(results).encode(), repr(variances).encode(), with_adapters(engine)
    return [hashlib.sha256(data).hexdigest()[:16] for data in parts]


def with_adapters(engine):
    """Returns every log-probability of a batch of two adapters and their base."""
    weights = adapter_weights(engine.model.config, 5), adapter_weights(engine.model.config, 40, [0, 2, 7])
    sequences = [
        Sequence(list(range(9 + 8 * n)), 3 + n, seed=n, logprobs=VOCABULARY, adapter=adapter)
        for n, adapter in enumerate([None, *map(engine.load_adapter, weights)])
    ]
    engine.run(sequences)
    scores = [(score.logprob, score.top) for s in sequences for score in s.scores.values()]
    assert len(scores) == 12
    return repr(scores).encode()


if __name__ == "__main__":
    print(*(digest for precision in ("float32", "float16", "int16", "int8") for digest in digests(precision)))
    print(*digests("float32", **ALIBI))

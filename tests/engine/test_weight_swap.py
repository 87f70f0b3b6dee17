"""A swap of weights gives the bits of a fresh load, and one that fails changes nothing."""

import errno
import gc
import mmap
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpt2_serve.engine.kernels.cpu import weights as weight_store
from gpt2_serve.engine.load import load_engine
from gpt2_serve.engine.self_draft import LEAST_USEFUL_STEPS
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions, SharedDevice
from gpt2_serve.engine.weight_swap import stage_weights
from gpt2_serve.errors import StartupError
from gpt2_serve.sampling_params import SamplingParams
from tests.models import checkpoint_of, draft_itself, random_ids, tiny_model, wanting_states

PRECISIONS = ["float32", "float16", "int16", "int8"]
KINDS = [*PRECISIONS, "reference"]


def in_memory(model, **changed):
    """Returns a checkpoint of read-only views, as that of a module in memory is."""
    arrays = {name.removeprefix("transformer."): each.numpy() for name, each in model.state_dict().items()}
    for array in (arrays := arrays | changed).values():
        array.flags.writeable = False
    return replace(checkpoint_of(model), readers={name: array.view for name, array in arrays.items()})


@pytest.fixture(scope="module")
def old():
    return in_memory(tiny_model(0))


@pytest.fixture(scope="module")
def new():
    return in_memory(tiny_model(1))


@pytest.fixture
def load():
    engines = []

    def load(checkpoint, kind="int16", **options):
        named = {"kernels" if kind == "reference" else "precision": kind}
        options = EngineOptions("cpu", threads=2, speculation=False, **named, **options)
        engines.append(load_engine(checkpoint, options))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()


def results(engine):
    """Returns what reads every weight: sampled tokens, their scores, and the last hidden states."""
    sampling = SamplingParams(repetition_penalty=1.3)
    texts = [Sequence(random_ids(n, n), 8, sampling, seed=n, logprobs=2) for n in (3, 40)]
    engine.run([*texts, states := wanting_states(random_ids(5), engine.model.config.n_layer)])
    assert [text.error for text in texts] == [None, None]
    return [(text.tokens, text.scores) for text in texts], states.hidden_states.rows.tobytes()


def swap(engine, checkpoint):
    stage_weights(engine, checkpoint).commit()


def with_value(checkpoint, name, value, at=-1):
    array = checkpoint.readers[name]().copy()
    array.flat[at] = value
    return replace(checkpoint, readers=checkpoint.readers | {name: array.copy})


@pytest.mark.parametrize("kind", KINDS)
def test_each_swap_gives_the_bits_of_a_fresh_load(load, old, new, kind):
    untied = in_memory(tiny_model(2, tie_word_embeddings=False))
    tied = replace(new, readers={name: read for name, read in new.readers.items() if "lm_head" not in name})
    engine = load(old, kind)
    before = results(engine)
    for checkpoint in (tied, untied, old):  # the last two are packed over earlier weights
        swap(engine, checkpoint)
        assert not engine.scheduler.pool.evictable
        assert (found := results(engine)) == results(load(checkpoint, kind))
        assert (found == before) == (checkpoint is old)


def test_the_old_weights_serve_until_the_commit_even_while_new_ones_are_staged(load, old, new):
    engine, staged = load(old), []
    expected = results(engine)
    stager = threading.Thread(target=lambda: staged.extend(stage_weights(engine, new) for _ in range(20)))
    stager.start()
    while stager.is_alive():
        assert results(engine) == expected
    for each in staged[1:]:
        each.discard()
    assert results(engine) == expected
    staged[0].commit()
    staged[0].discard()
    assert results(engine) == results(load(new))


def test_weights_are_committed_only_once_and_only_to_an_idle_engine(load, old, new):
    engine = load(old)
    staged = stage_weights(engine, new)
    engine.add([Sequence([1], 2)])
    with pytest.raises(RuntimeError, match="idle"):
        staged.commit()
    engine.run([])
    staged.commit()
    with pytest.raises(RuntimeError, match="once"):
        staged.commit()
    assert results(engine) == results(load(new))


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_that_is_not_finite_is_named_and_the_old_ones_go_on(load, old, kind):
    engine = load(old, kind, prefix_cache_bytes=0)  # a reused prefix changes the reference's last bits
    new = in_memory(tiny_model(2, tie_word_embeddings=False))
    expected = results(engine)
    for name in new.readers:
        for value, at in ((np.nan, 0), (np.inf, -1), (-np.inf, 50)):
            with pytest.raises(StartupError, match=f": {name} holds NaN or infinity"):
                stage_weights(engine, with_value(new, name, value, at))
    assert results(engine) == expected


@pytest.mark.parametrize("name", ["h.1.mlp.c_proj.weight", "lm_head.weight"])
def test_weights_beyond_float16_are_refused(load, old, new, name):
    with pytest.raises(StartupError, match="too large for float16"):
        stage_weights(load(old, "float16"), with_value(new, name, -1e6))


@pytest.mark.parametrize(("raised", "seen"), [(OSError, StartupError), (KeyboardInterrupt,) * 2])
def test_a_reader_that_raises_leaves_the_old_weights_and_a_later_swap_works(load, old, new, raised, seen):
    def fail():
        raise raised

    engine = load(new)
    swap(engine, old)
    expected = results(engine)
    with pytest.raises(seen):
        stage_weights(engine, replace(new, readers=new.readers | {"h.1.mlp.c_fc.weight": fail}))
    assert results(engine) == expected
    swap(engine, new)
    assert results(engine) == results(load(new))


def test_a_lack_of_memory_is_named(load, old, new, monkeypatch):
    def refuse(size):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    engine = load(old)
    monkeypatch.setattr(weight_store, "_anonymous", refuse)
    with pytest.raises(StartupError, match="too little memory"):
        stage_weights(engine, new)


def test_ctrl_c_during_a_commit_leaves_no_mixture(load, old, new, monkeypatch):
    engine, copy, copies = load(old, "reference"), torch.Tensor.copy_, []

    def interrupted_once(target, source):
        copies.append(copy(target, source))
        if len(copies) == 5:
            raise KeyboardInterrupt

    staged = stage_weights(engine, new)
    monkeypatch.setattr(torch.Tensor, "copy_", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        staged.commit()
    assert results(engine) == results(load(new, "reference"))


def test_a_model_that_was_loaded_in_inference_mode_can_be_swapped_outside_it(load, old, new):
    with torch.inference_mode():
        engine = load(old, "reference")
    swap(engine, new)
    with torch.inference_mode():
        assert results(engine) == results(load(new, "reference"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_callers_arrays_are_neither_changed_nor_kept(load, old, kind):
    engine, model = load(old, kind), tiny_model(1)
    checkpoint, before = in_memory(model), {name: each.clone() for name, each in model.state_dict().items()}
    staged = stage_weights(engine, checkpoint)
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name])
    for parameter in model.parameters():
        parameter.data.zero_()
    staged.commit()
    assert results(engine) == results(load(in_memory(tiny_model(1)), kind))
    arrays = [weakref.ref(read.__self__) for read in checkpoint.readers.values()]
    del checkpoint
    assert not any(array() is not None for array in arrays)


@pytest.mark.parametrize("shared", [False, True])
def test_swaps_take_turns_in_two_sets_of_memory(load, old, new, monkeypatch, shared):
    mappings = weakref.WeakSet()

    class Noted(mmap.mmap):
        def __init__(self, file, *_, **__):
            mappings.add(self)
            anonymous.append(file == -1)

    anonymous, device = [], SharedDevice(2, 1 << 30)
    monkeypatch.setattr(mmap, "mmap", Noted)
    engine = load(old, shared=device if shared else None)
    first = len(mappings), sum(anonymous)
    gc.disable()
    try:
        for checkpoint in 3 * (new, old):
            swap(engine, checkpoint)
            results(engine)
            assert sum(anonymous) == 2 * first[1]
    finally:
        gc.enable()
    engine.kernels.commands.pool.close()  # a thread that is late holds the weights of its step
    engine.kernels.commands.weights.swap_out()
    assert len(mappings) == first[0]


def test_the_old_weights_swap_file_is_forgotten(load, old, new):
    device = SharedDevice(2, 1 << 30)
    engine, expected = load(old, shared=device), results(load(new))
    store = engine.kernels.commands.weights
    store.swap_out()
    swap(engine, new)
    store.swap_in()
    assert results(engine) == expected
    store.swap_out()
    store.swap_in()
    assert results(engine) == expected
    device.close()


def test_the_draft_is_released_and_made_again_from_the_new_weights(load, old, new):
    engine, fresh = draft_itself(load(old)), draft_itself(load(new))
    if not engine.self_draft:
        pytest.skip("this processor has no low-bit copy")
    results(engine)
    swap(engine, new)
    assert engine.self_draft.held_bytes == 0
    engine.make_draft()
    accepted = engine.counters.accepted
    assert results(engine) == results(fresh)
    assert engine.counters.accepted - accepted == fresh.counters.accepted > 0


def test_after_a_swap_an_idle_engine_makes_no_draft_for_a_few_short_rollouts(load, old, new):
    engine = draft_itself(load(old))
    if not engine.self_draft:
        pytest.skip("this processor has no low-bit copy")
    swap(engine, new)
    due = []
    for seed in range(LEAST_USEFUL_STEPS // 10):
        engine.run([Sequence([1], 16, seed=seed)])
        due.append(engine.self_draft.is_due or engine.self_draft.copy.is_made)
    assert not any(due[:10])
    assert due[-1]

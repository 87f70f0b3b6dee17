"""A swap of weights keeps the CUDA graphs, and takes no memory on the card."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt2_serve.engine.kernels.cuda import load
from gpt2_serve.engine.kernels.cuda.cards import card_for
from gpt2_serve.engine.sequence import Sequence
from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.engine.weight_swap import stage_weights
from gpt2_serve.errors import StartupError
from tests.cuda import DEVICE
from tests.cuda.stand_ins import DryKernels, kernels_here, stream_here
from tests.models import checkpoint_of, engine_of, tiny_model

pytestmark = pytest.mark.triton

SIZES = {"n_layer": 1, "n_embd": 16, "n_head": 1, "n_inner": 20, "vocab_size": 19, "n_positions": 20}


def results(engine):
    engine.run([sequence := Sequence([3], 2, seed=1, logprobs=2)])
    assert sequence.error is None
    return sequence.tokens, sequence.scores


@pytest.mark.parametrize("capability", [(8, 0), (7, 5)], ids=str)
def test_the_graphs_of_the_old_weights_give_the_bits_of_a_fresh_load(capability, monkeypatch):
    monkeypatch.setattr(load, "triton_kernels", lambda device: kernels_here(capability))
    monkeypatch.setattr(load, "device_stream", stream_here)
    for check in ("check_kernels", "check_graphs", "check_overlap"):
        monkeypatch.setattr(load, check, lambda *_: True)
    monkeypatch.setattr(load, "add_matching_tiles", lambda *_: {})
    monkeypatch.setattr(load, "_release_memory", lambda: None)
    old, new = checkpoint_of(tiny_model(0, **SIZES)), checkpoint_of(tiny_model(1, **SIZES))
    options = EngineOptions(max_running_rows=1, max_step_tokens=1)
    engine, fresh = (load.load_gpu_engine(each, str(DEVICE), options, None) for each in (old, new))
    before, graphs = results(engine), engine.graphs
    engine.capture = engine.kernels.prepare = None  # which a capture, and an eager step, would call
    stage_weights(engine, new).commit()
    assert results(engine) == results(fresh) != before
    assert engine.graphs is graphs


class OnTheCard(TorchDispatchMode):
    """Notes the operations that give a tensor on the meta device."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(result)):
            self.operations.add(operation)
            if operation is torch.ops.aten.copy_.default:  # or PyTorch would convert it in a new tensor
                assert len({(each.shape, each.dtype, each.stride()) for each in args[:2]}) == 1
        return result


@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=str)
def test_staging_leaves_the_card_alone_and_a_commit_only_copies(capability):
    engine = engine_of(tiny_model(0), DryKernels(card_for(capability)))
    with OnTheCard() as card:
        staged = stage_weights(engine, checkpoint_of(tiny_model(1)))
        assert not card.operations
        staged.commit()
    assert (card.operations, engine.kernels.launches) == ({torch.ops.aten.copy_.default}, [])


def test_weights_beyond_float16_are_refused_as_they_are_staged():
    engine, model = engine_of(tiny_model(0), DryKernels(card_for((9, 0)))), tiny_model(1)
    model.transformer.h[1].mlp.c_proj.weight.data[0, 0] = 1e6
    with pytest.raises(StartupError, match="too large for float16"):
        stage_weights(engine, checkpoint_of(model))

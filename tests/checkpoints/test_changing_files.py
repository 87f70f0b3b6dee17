"""A checkpoint that changes as it loads gives the old model, the new one or an error, and never a blend."""

import errno
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gpt2_serve.errors import StartupError
from gpt2_serve.models import checkpoint, file_versions, spec
from gpt2_serve.models.config import shapes
from gpt2_serve.models.spec import tokenizer_source
from gpt2_serve.services.generator import load
from gpt2_serve.services.hosted.runner import TokenizedInput
from gpt2_serve.services.hosted.tasks import PIPELINES
from gpt2_serve.settings import Settings
from tests.checkpoints import saved
from tests.checkpoints.test_lora import save_adapter
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")


def save_all(kind, folder, seed):
    """Saves a model in `folder / "model"`. Each of its files differs with the seed, but not in size."""
    activation = ("relu", "silu")[seed]
    model = tiny_model(seed, vocab_size=4, n_embd=12, n_positions=16, activation_function=activation)
    model.generation_config.pad_token_id = seed
    own = folder / "model"
    if kind == "adapter":
        model.save_pretrained(folder / "base")
        save_adapter((model, ""), own, lora_alpha=5 + seed, modules_to_save=["ln_f"])
    else:
        model.save_pretrained(own, max_shard_size="5KB" if kind == "shards" else "1GB")
    if kind == "pickle":
        (own / "model.safetensors").unlink()
        torch.save(model.state_dict(), own / "last.pt")
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(("abcd", "dcba")[seed])}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=str(seed)).save_pretrained(own)


def loaded(folder, pause):
    """Returns all that a load takes from the files. It calls `pause` between its steps."""
    base = str(folder / "base") if (folder / "base").exists() else None
    opened = load.open_model(spec.resolve(Settings(model=str(folder / "model"), base_model=base)))
    found, weights = opened.checkpoint, []
    for index, (name, shape) in enumerate(shapes(found.config)):
        if index in (0, 1, 20):
            pause()
        if name in found.readers:
            weights.append(found.tensor(name, *shape).tobytes())
    pause()
    described = found.config, found.generation_json, opened.vocabulary.digest, opened.template
    return weights, described, opened.digest()


def in_place(new, old):
    """Keeps the file's inode, its size and even its time."""
    before = old.stat()
    while old.stat().st_ctime_ns == before.st_ctime_ns:  # the clock may tick only every few milliseconds
        old.write_bytes(new.read_bytes())
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


def replaced(new, old):
    os.replace(shutil.copy(new, old.with_name("next")), old)


@pytest.mark.parametrize("write", [in_place, replaced])
@pytest.mark.parametrize("kind", ["whole", "shards", "pickle", "adapter"])
def test_files_that_change_at_any_step_give_no_blend(kind, write, tmp_path, monkeypatch):
    old, new, work = tmp_path / "old", tmp_path / "new", tmp_path / "work"
    save_all(kind, old, 0)
    save_all(kind, new, 1)
    wholes = [loaded(folder, Mock()) for folder in (old, new)]
    pause = Mock()

    def pausing(function):
        return lambda *arguments: (pause(), function(*arguments))[1]

    steps = {
        spec: ("find_model", "check_configs", "_own_tokenizer"),
        load: ("read_checkpoint", "load_vocabulary", "load_chat_template"),
        checkpoint: ("read_state_dict",),
        file_versions: ("_file_digest",),
    }
    for module, names in steps.items():
        for name in names:
            monkeypatch.setattr(module, name, pausing(getattr(module, name)))

    def save_again():
        for path in new.glob("*/*"):
            write(path, work / path.relative_to(new))

    loaded(old, pause)
    refused = 0
    for moment in range(pause.call_count):
        shutil.copytree(old, work, dirs_exist_ok=True)
        calls = itertools.count()
        pause.side_effect = lambda: next(calls) == moment and save_again()  # noqa: B023
        try:
            assert loaded(work, pause) in wholes, f"a blend at step {moment}"
        except StartupError as error:
            refused += "has changed since it was opened" in str(error)
    assert refused == moment  # all but the first, which came before anything was read


@pytest.mark.parametrize("kind", ["whole", "pickle"])
def test_no_file_is_mapped_since_cutting_it_short_would_kill_the_process(kind, tmp_path):
    """A file that is larger than the address space can be read, but not mapped."""
    model = tiny_model(vocab_size=4, n_embd=12, n_positions=16).transformer
    model.config.save_pretrained(tmp_path)
    state, path = model.state_dict() | {"v_head.weight": torch.zeros(1 << 23)}, tmp_path / "model.bin"
    (save_file if kind == "whole" else torch.save)(state, path)
    assert with_little_memory(path) == []


def test_a_trainers_logs_may_change(tmp_path):
    save_all("whole", tmp_path, 0)
    log = tmp_path / "model" / "trainer_state.json"
    assert loaded(tmp_path, lambda: log.write_text("{}")) == loaded(tmp_path, Mock())


def test_a_pipelines_model_does_not_change_with_its_file(tmp_path, monkeypatch):
    for seed in (0, 1):
        save_all("whole", tmp_path / str(seed), seed)
    old, new = (tmp_path / seed / "model" / "model.safetensors" for seed in "01")
    task = "feature-extraction"
    with closing(PIPELINES[task](task, str(old.parent), None)) as pipeline:
        call = pipeline.prepare({})
        rows = [TokenizedInput(0, row.num_tokens, row) for row in pipeline.rows("abc", 0, call)]
        before = pipeline.result(pipeline.run(rows), 0, call)
        in_place(new, old)
        assert np.array_equal(pipeline.result(pipeline.run(rows), 0, call), before)
    load = AutoTokenizer.from_pretrained
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *a, **k: replaced(new, old) or load(*a, **k))
    with pytest.raises(StartupError, match="has changed since it was opened"):
        PIPELINES[task](task, str(old.parent), None)


SHORT_OF_MEMORY = """
import resource, sys, psutil
from gpt2_serve.models.checkpoint import read_checkpoint
from gpt2_serve.models.saved_model import find_model
from gpt2_serve.errors import StartupError

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (16 << 20), -1))
for path in sys.argv[1:]:
    try:
        opened = read_checkpoint(find_model(path))
        opened.tensor("wte.weight", opened.config.vocab_size, 12)
    except StartupError as error:
        print(error)
"""


def with_little_memory(*files):
    """Returns the errors from reading each file's embedding, with 16 MiB of address space to spare."""
    if sys.platform != "linux":
        pytest.skip("it limits the address space")
    ran = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY, *files], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout.splitlines()


def test_too_little_memory_is_not_called_damage(tmp_path):
    model = tiny_model(vocab_size=4, n_embd=12, n_positions=16).transformer
    state = model.state_dict() | {"wte.weight": torch.zeros(1 << 20, 12)}
    model.config.vocab_size = 1 << 20
    model.config.save_pretrained(tmp_path)
    files = tmp_path / "a.safetensors", tmp_path / "b.pt"
    save_file(state, files[0])
    torch.save(state, files[1])
    said = [line.partition(" (ulimit -v allows")[0] for line in with_little_memory(*files)]
    assert said == [f"{path} cannot be read: there is too little memory" for path in files]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))], ids=repr)
def test_too_little_memory_does_not_choose_another_tokenizer(error, tmp_path, monkeypatch):
    path = saved.save_nanogpt(saved.nanogpt_state(2), tmp_path)
    path.with_name("meta.pkl").write_bytes(pickle.dumps({"stoi": {"a": 0, "b": 1}}))
    monkeypatch.setattr("gpt2_serve.models.pickles._check_memo", Mock(side_effect=error))
    with pytest.raises(StartupError, match="cannot be read: there is too little memory"):
        tokenizer_source(Settings(model=str(path)))

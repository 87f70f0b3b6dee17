"""A tokenizer is converted once, and a process that loads one imports neither transformers nor torch."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers  # noqa: F401  (once it is imported, conversions run in this process)
from tokenizers import ByteLevelBPETokenizer

import gpt2_serve
from gpt2_serve.errors import StartupError
from gpt2_serve.text import conversion
from gpt2_serve.text.vocabulary import load_vocabulary
from tests.prose import PROSE

SCRIPT = """
import sys
sys.path.append({package!r})
from gpt2_serve.text.vocabulary import load_vocabulary
print(list(load_vocabulary("model").encode("a great war", 99).ids))
assert not {{"transformers", "torch"}} & set(sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([PROSE], vocab_size=300, show_progress=False)
    (tmp_path / "model").mkdir()
    trained.save(str(tmp_path / "model/tokenizer.json"))
    return tmp_path / "model"


@pytest.fixture
def convert(monkeypatch):
    monkeypatch.setattr(conversion, "convert", Mock(wraps=conversion.convert))
    return conversion.convert


def ids(folder):
    return list(load_vocabulary(str(folder)).encode("a great war", 99).ids)


def test_a_child_converts_whatever_the_current_folder_holds(folder, tmp_path, convert):
    (tmp_path / "transformers.py").write_text("raise SystemExit('the wrong module')")
    script = SCRIPT.format(package=str(Path(gpt2_serve.__file__).parents[1]))
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == str(ids(folder))
    assert not convert.called


def test_a_child_that_dies_is_reported_in_one_line(folder, tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text("raise MemoryError('none left')")
    monkeypatch.setattr(conversion, "__file__", str(tmp_path / "dies.py"))
    monkeypatch.delitem(sys.modules, "transformers")
    with pytest.raises(StartupError, match=r"^.* ended with status 1: MemoryError: none left$"):
        ids(folder)


def test_a_changed_file_or_library_is_converted_again(folder, convert, monkeypatch):
    plain = ids(folder)
    assert (ids(folder), convert.call_count) == (plain, 1)
    (folder / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert ids(folder) != plain
    monkeypatch.setattr(conversion, "version", lambda name: "99")
    ids(folder)
    assert convert.call_count == 3


def test_a_damaged_entry_is_replaced(folder, tmp_path, convert):
    expected = ids(folder)
    (entry,) = (tmp_path / "cache/gpt2-serve/tokenizers").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-100], whole.replace(b"299", b"298")):
        entry.write_bytes(damaged)
        assert ids(folder) == expected
        assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(folder, convert):
    Path(os.environ["XDG_CACHE_HOME"]).touch()  # a file, since root can write to any folder
    assert ids(folder) == ids(folder)
    assert convert.call_count == 2

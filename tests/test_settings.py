import dataclasses
import re

import pytest

from gpt2_serve.engine.sizing import EngineOptions
from gpt2_serve.errors import StartupError
from gpt2_serve.settings import Settings, environment_warnings, load_settings
from tests.loopback import ROOT


def test_the_environment_wins_over_args(monkeypatch):
    monkeypatch.setenv("GPT2_SERVE_PRECISION", "float32")
    monkeypatch.setenv("GPT2_SERVE_SERVED_MODEL_NAME", "a, b/c")
    monkeypatch.setenv("GPT2_SERVE_MODEL", "")
    settings = load_settings({"precision": "float16", "model": "x/y", "cache_bytes": "1GiB", "device": None})
    assert (settings.precision, settings.names, settings.model) == ("float32", ("a", "b/c"), "x/y")
    assert (settings.cache_bytes, settings.device) == (1 << 30, "auto")


@pytest.mark.parametrize(("given", "device"), [(-1, "cpu"), ("-1", "cpu"), (1, "cuda:1"), ("CUDA", "cuda")])
def test_devices_are_also_taken_as_numbers(given, device):
    assert load_settings({"device": given}).device == device


def test_a_folder_is_made_absolute_and_lends_its_name(tmp_path, monkeypatch):
    (tmp_path / "poems").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/another")
    settings = load_settings({"model": "poems/", "tokenizer": "~/none"})
    assert (settings.model, settings.names) == (str(tmp_path / "poems"), ("poems",))
    assert settings.tokenizer == "/home/another/none"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"modle": "x"}, "unknown setting 'modle' (did you mean model?)"),
        ({"_env_file": "x"}, "unknown setting '_env_file'"),
        ({"precision": "int4"}, "precision = 'int4'"),
        ({"device": "tpu"}, "device = 'tpu'"),
        ({"cache_ttl_s": 0}, "cache_ttl_s = 0"),
        ({"cache_bytes": -1}, "cache_bytes = -1"),
        ({"min_replicas": 3, "max_replicas": 2}, "min_replicas (3) is above max_replicas (2)"),
    ],
)
def test_a_bad_setting_is_named(args, words):
    with pytest.raises(StartupError, match=re.escape(words)):
        load_settings(args)


def test_an_unknown_variable_only_warns(monkeypatch):
    monkeypatch.setenv("GPT2_SERVE_MODLE", "x")
    assert load_settings({}).model == "openai-community/gpt2"
    assert environment_warnings() == [
        "GPT2_SERVE_MODLE names no setting and is ignored (did you mean model?)"
    ]


def test_the_engines_defaults_are_the_settings_defaults():
    defaults = dataclasses.asdict(EngineOptions())
    del defaults["fill_device"], defaults["shared"]  # they are no settings
    assert defaults == load_settings({}).model_dump(include=set(defaults))


def test_the_manual_has_each_setting_in_one_table():
    def rows_naming(name, page):
        return len(re.findall(rf"^\| [^|]*`{name}`", page.read_text(), re.M))

    for name in Settings.model_fields:
        assert rows_naming(name, ROOT / "docs/settings.md") == 1, name
    for page in set((ROOT / "docs").glob("*.md")) - {ROOT / "docs/settings.md"}:
        assert not re.search(r"^\| (Setting|Limit) \|", page.read_text(), re.M), page


def test_keywords_win_over_the_environment(monkeypatch):
    monkeypatch.setenv("GPT2_SERVE_THREADS", "2")
    monkeypatch.setenv("GPT2_SERVE_WORKERS", "2")
    settings = load_settings({"threads": 1, "workers": 1}, {"threads": 3, "workers": None})
    assert (settings.threads, settings.workers) == (3, 2)

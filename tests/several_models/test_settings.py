"""Naming several models, in the settings and on the command line."""

import json

import pytest

from gpt2_serve.cli.start import model_settings
from gpt2_serve.errors import StartupError
from gpt2_serve.settings import load_settings, missing_model_warnings


def test_a_model_takes_the_servers_options_and_none_of_the_default_models_files(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "poems").mkdir()
    monkeypatch.setenv("GPT2_SERVE_MODEL", "acme/default")
    monkeypatch.setenv(
        "GPT2_SERVE_MODELS", '{"poems": "./poems", "124": {"model": "x", "precision": "int8"}}'
    )
    settings = load_settings({"precision": "float32", "tokenizer": "t", "revision": "r", "max_beams": 3})
    poems, numbered = map(settings.for_model, settings.models)
    assert (poems.model, poems.names, poems.precision) == (str(tmp_path / "poems"), ("poems",), "float32")
    assert (poems.tokenizer, poems.revision, poems.max_beams, numbered.precision) == (None, None, 3, "int8")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("poems=./poems", "should be JSON"),
        (["a", "b"], "should map each name to a source"),
        ({"a,b": "x"}, "should have no comma"),
        ({"tgi": "x"}, "what chat clients send"),
        ({"x" * 101: "x"}, "limit of 100 bytes"),
        ({"openai-community/gpt2": "x"}, "names both the default model and one of models"),
        ({"a": {"model": "x", "device": "cpu"}}, r"models\.a\.device = 'cpu': a model takes only model, "),
        ({"a": {"model": "x", "precision": "fp8"}}, r"models\.a\.precision"),
        ({"a": {"precision": "int8"}}, r"models\.a\.model"),
    ],
)
def test_a_fault_is_named(models, message):
    with pytest.raises(StartupError, match=message):
        load_settings({"models": models})


def test_a_path_that_is_not_there_yet_only_warns(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = load_settings({"models": {"later": "./later", "here": ".", "hub": "acme/gpt2"}})
    assert missing_model_warnings(settings) == [f"the model later will fail until {tmp_path}/later exists"]


def test_flags_name_models_and_a_path_may_hold_an_equals_sign(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/lr=0.1").mkdir(parents=True)
    assert model_settings([]) == {}
    assert model_settings(["runs/lr=0.1"]) == {"model": "runs/lr=0.1"}
    found = model_settings(["base=gpt2", "runs/lr=0.1/", "acme/poems", "low=runs/lr=0.1", "./not/here"])
    others = {
        "lr=0.1": "runs/lr=0.1/",
        "acme/poems": "acme/poems",
        "low": "runs/lr=0.1",
        "here": "./not/here",
    }
    assert found == {"model": "gpt2", "served_model_name": "base", "models": json.dumps(others)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["./a/best", "./b/best"], "two models would be called 'best'"),
        (["a="], "NAME=SOURCE"),
        (["=a"], "NAME="),
    ],
)
def test_flags_that_are_unclear_are_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        model_settings(flags)

"""A recipe makes an equal runtime elsewhere, and its bytes change whenever the results could."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from gpt2_serve import ServeError, StartupError
from gpt2_serve.core.runtime import Runtime
from gpt2_serve.text import vocabulary
from tests.checkpoints.runtimes import OPTIONS, complete, letters, save, scores, small, swap


def pickled(runtime):
    return pickle.dumps(runtime.recipe())


def remade(recipe):
    return closing(Runtime.from_recipe(pickle.loads(recipe)))


def test_another_process_gives_the_same_bytes(started, tmp_path):
    settings = {"model": save(small(), tmp_path), "models": {"a": str(tmp_path)}, **OPTIONS}
    code = (
        "import pickle, sys; from gpt2_serve.core.runtime import Runtime; "
        f"sys.stdout.buffer.write(pickle.dumps(Runtime({settings}).recipe()))"
    )
    runtime = started(**settings)
    scores(runtime, "a")
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == pickled(runtime)


def test_the_environment_and_the_folder_do_not_count(started, tmp_path, monkeypatch):
    save(small(), tmp_path / "model")
    save(small(1), tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    other = {"model": "./other", "kv_cache_bytes": "1MB"}
    runtime = started("./model", models={"a": other}, api_keys="hush", database_url="sqlite:///hush")
    recipe = pickled(runtime)
    assert b"hush" not in recipe
    monkeypatch.chdir("/")
    for name, value in (("MAX_MODEL_LEN", "4"), ("PRECISION", "int8"), ("MODELS", '{"b": "/none"}')):
        monkeypatch.setenv(f"GPT2_SERVE_{name}", value)
    with remade(recipe) as other:
        assert (complete(other), scores(other, "a")) == (complete(runtime), scores(runtime, "a"))
        assert complete(other, model="model")
        assert pickled(other) == recipe


def test_other_settings_or_files_give_other_bytes_and_old_recipes_are_refused(started, tmp_path):
    def runtime(**more):
        return started(
            tmp_path / "model", models={"a": tmp_path / "a"}, embedding_model=tmp_path / "e", **more
        )

    for name in ("model", "a", "e"):
        save(small(), tmp_path / name)
    first = runtime()
    scores(first, "a")
    recipes = [pickled(first)]
    (tmp_path / "a" / "results.json").write_text("{}")
    assert pickled(runtime()) == recipes[0] != pickled(runtime(max_model_len=12))
    for name in ("model", "a", "e"):
        save(small(1), tmp_path / name)
        with pytest.raises(StartupError, match="have changed since"):
            remade(recipes[-1])
        recipes.append(pickled(runtime()))
        assert name == "e" or pickled(first) == recipes[0]  # it still serves what it has loaded
    assert len(set(recipes)) == 4

    with remade(recipes[-1]) as late:
        save(small(2), tmp_path / "a")
        with pytest.raises(ServeError, match="have changed since"):
            scores(late, "a")


def test_it_follows_new_weights_from_a_path_and_keeps_the_tokenizer(started, tmp_path):
    first = save(small(), tmp_path / "first")
    runtime = started(first, models={"a": first})
    recipes = [pickled(runtime)]
    for seed, name in ((1, None), (2, "a")):
        small(seed).save_pretrained(tmp_path / str(seed))
        swap(runtime, tmp_path / str(seed), name)
        recipes.append(pickled(runtime))
    assert len(set(recipes)) == 3
    with remade(recipes[-1]) as other:
        for name in ("first", "a"):
            assert complete(other, model=name, logprobs=1) == complete(runtime, model=name, logprobs=1)
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(StartupError, match="does not exist"):
        remade(recipes[-1])


def test_what_came_from_memory_has_no_recipe(started, tmp_path):
    folder = save(small(), tmp_path)
    with pytest.raises(TypeError, match=r"its tokenizer came from memory.*save_pretrained"):
        started(folder, tokenizer=letters()).recipe()
    runtime = started(small(), tokenizer=folder, models={"a": folder})
    with pytest.raises(TypeError, match="its weights came from memory"):
        runtime.recipe()
    swap(runtime, folder)
    with remade(pickled(runtime)) as other:
        assert scores(other) == scores(runtime)
    swap(runtime, small(), "a")
    with pytest.raises(TypeError, match="a's weights came from memory"):
        runtime.recipe()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_forked_child_opens_its_own_though_locks_were_held(kernels, started, tmp_path, monkeypatch):
    def answers(runtime):
        return scores(runtime), complete(runtime, prompt=["a", "b"], structured_outputs={"regex": "[a-f]{3}"})

    def in_child():
        runtime.begin_closing()
        with closing(Runtime.from_recipe(runtime.recipe())) as own:
            assert answers(own) == expected

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    runtime = started(save(small(), tmp_path), kernels=kernels, threads=2)
    expected = answers(runtime)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    with runtime._loading, vocabulary._looking_up:
        child.start()
    child.join(40)
    child.kill()
    assert child.exitcode == 0
    assert answers(runtime) == expected

"""Adapters share their base, have the same bits in any company, and come and go through `LLM`."""

import copy
import gc
import json
import os
import pickle
import shutil
import threading
import weakref

import pytest
import torch
from peft import get_peft_model_state_dict
from transformers import GPT2LMHeadModel, PreTrainedTokenizerFast

from gpt2_serve import LLM, InvalidRequest, StartupError
from gpt2_serve.library.changes import staged_weights
from gpt2_serve.models.file_versions import digest
from gpt2_serve.services.generator import adapter_file, base
from tests.loopback import wait_for
from tests.models import oracle_logits
from tests.several_models.conftest import ONE_MODEL, OPTIONS, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft.*")

IDS = list(range(40, 80))  # which fill blocks, so a prefix that passed between models would show
KINDS = {
    "p": {},
    "q": {"target_modules": ["c_fc", "c_proj"], "use_rslora": True},
    "r": {"target_modules": "all-linear", "rank_pattern": {"c_fc": 5}},
    "dora": {"use_dora": True},
}
ADAPTER_BYTES = 16_000  # more than the first takes, and less than five of it do


@pytest.fixture(scope="module")
def saved(folders, tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def modules(folders, saved):
    """PEFT's models. Their adapters are saved under the same names."""
    return {
        name: save_adapter(folders["a"], saved / name, seed, **options)
        for seed, (name, options) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="module")
def alone(modules, saved, folders):
    """What each adapter, and each of two bases, answers as the only model."""
    found = {}
    for name, source in ({name: saved / name for name in KINDS} | {k: folders[k] for k in "ab"}).items():
        with LLM(source, **OPTIONS) as llm:
            found[name] = answer(llm)
    assert len(set(found.values())) == len(found)
    return found


@pytest.fixture
def llm(folders, modules):
    with LLM(folders["a"], **OPTIONS) as llm:
        yield llm


@pytest.fixture
def loads(monkeypatch):
    """Lists each time that a whole model's weights are packed."""
    found = []
    for name in ("load_engine", "stage_weights"):
        real = getattr(base, name)
        monkeypatch.setattr(base, name, lambda *given, f=real, n=name: (found.append(n), f(*given))[1])
    return found


def answers(llm, models):
    choices = llm.generate([IDS] * len(models), model=models, max_tokens=6, temperature=0, logprobs=0)
    return [tuple(choice.logprobs.token_logprobs) for choice in choices]


def answer(llm, model=None):
    return answers(llm, [model])[0]


def pool_of(llm):
    return llm._runtime.pool


def test_each_gives_pefts_logits_and_its_own_bits_among_the_others(llm, modules, saved, alone, loads):
    for name in KINDS:
        llm.add_model(name, saved / name)
    assert (llm.models, loads) == (["a", *KINDS], ["load_engine"])  # that of the merged one
    names = [*KINDS, "a"] * 2
    assert answers(llm, names) == [alone[name] for name in names]
    for name, module in modules.items():
        found = torch.from_numpy(llm.logits(IDS, model=name, positions="all")[0])
        torch.testing.assert_close(found, oracle_logits(module, IDS), atol=2e-4, rtol=0)
    assert [pool_of(llm).served(name).status().base for name in ("p", "dora")] == [
        llm._runtime.settings.model,
        None,
    ]
    before = pool_of(llm).served("q").figures().counters.generated
    answers(llm, ["p", "q", "a"])
    assert pool_of(llm).served("q").figures().counters.generated == before + 6


def test_a_list_of_models_runs_in_one_batch(llm, saved):
    names = [str(index) for index in range(12)]
    for name in names:
        llm.add_model(name, saved / "pqr"[int(name) % 3])
    engine, stepped = pool_of(llm).default.engine, threading.Event()
    real = engine.step

    def step():
        """Holds the first request until the others have come."""
        if not stepped.is_set():
            wait_for(lambda: len(pool_of(llm).thread._open) == len(names))
            stepped.set()
        return real()

    engine.step = step
    answers(llm, names)
    assert engine.counters.most_rows == len(names)


def test_every_kind_of_call_has_the_bits_of_the_adapter_alone(llm, saved):
    def results(llm, **model):
        return (
            llm.generate("Hi", num_beams=3, n=2, logprobs=0, **model),
            llm.generate("Hi", guided_regex="[ab]{5}", seed=1, logprobs=0, **model),
            "".join(llm.stream("Hi", seed=1, **model)),
            llm.score("Hello there", detail="words", **model),
            llm.embed("Hello", layer="all", **model).tolist(),
        )

    llm.add_model("r", saved / "r")
    with LLM(saved / "r", **OPTIONS) as own:
        assert results(llm, model="r") == results(own)
        assert pool_of(llm).known_info("r") == pool_of(own).default_info
    assert all(theirs != ours for theirs, ours in zip(results(llm), results(llm, model="r"), strict=True))


def test_the_digest_is_that_of_the_files_as_queued_work_has_it(llm, folders, saved):
    llm.add_model("p", saved / "p")
    own = [saved / "p" / name for name in ("adapter_model.safetensors", "adapter_config.json")]
    files = [
        llm._runtime.pool.default.opened.checkpoint.files[0],
        *own,
        *pool_of(llm).default.vocabulary.files,
    ]
    assert pool_of(llm).known_info("p").model_digest == digest(files)


def test_a_base_is_found_by_its_weights_however_it_is_named(folders, modules, saved, alone, loads, tmp_path):
    copy = shutil.copytree(folders["a"], tmp_path / "copy")
    GPT2LMHeadModel.from_pretrained(copy).save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    with LLM(folders["b"], **OPTIONS) as llm:
        llm.add_model("p", saved / "p")  # whose base has no name
        llm.add_model("q", saved / "q", base_model=copy, precision="float32")
        llm.add_model("r", saved / "r", base_model=tmp_path / "shards", tokenizer=copy)
        llm.add_model("module", modules["q"])
        llm.add_model("a", copy)
        assert answers(llm, [*"pqra", "module"]) == [alone[name] for name in "pqraq"]
        assert len(loads) == 2


def test_no_other_weights_precision_or_context_is_taken_for_its_base(
    llm, folders, saved, alone, loads, tmp_path
):
    other = GPT2LMHeadModel.from_pretrained(shutil.copytree(folders["a"], tmp_path / "other"))
    with torch.no_grad():
        other.transformer.h[1].mlp.c_proj.weight[:, [3, 4]] *= -1
    other.save_pretrained(tmp_path / "other")
    options = [{"base_model": tmp_path / "other"}, {"precision": "int8"}, {"max_model_len": 64}]
    for index, own in enumerate(options):
        llm.add_model(str(index), saved / "p", **own)
    assert [each == alone["p"] for each in answers(llm, list("012"))] == [False, False, True]
    assert (len(loads), pool_of(llm).known_info("2").context) == (3, 64)


def test_it_may_bring_a_tokenizer_a_template_and_a_generation_config(llm, folders, saved, loads, tmp_path):
    own = shutil.copytree(saved / "p", tmp_path / "own")
    template = "{{ messages[0].content }}!"
    PreTrainedTokenizerFast.from_pretrained(folders["a"], chat_template=template).save_pretrained(own)
    (own / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    llm.add_model("own", own, generation_config="model")
    (reply,) = llm.chat(
        [{"role": "user", "content": "Hi"}], model="own", ignore_eos=True, return_token_ids=True
    )
    assert (llm.detokenize(reply.prompt_token_ids), len(reply.token_ids), loads) == (["Hi!"], 3, [])
    llm.add_model("reversed", own, tokenizer=folders["d"])
    assert llm.tokenize("Hi", model="reversed") == [[255 - i for i in llm.tokenize("Hi")[0]]]


def test_what_becomes_of_the_base_leaves_its_adapters_as_they_were(folders, modules, saved, alone, tmp_path):
    copy = shutil.copytree(folders["a"], tmp_path / "copy")
    with LLM(copy, **OPTIONS) as llm:
        llm.add_model("twin", copy)
        llm.add_model("p", saved / "p", base_model=copy)
        shutil.copytree(folders["b"], copy, dirs_exist_ok=True)
        llm.load_weights(copy)
        assert answers(llm, [None, "twin", "p"]) == [alone[name] for name in "bap"]
        llm.add_model("twin", copy)
        assert answers(llm, ["twin", "p"]) == [alone[name] for name in "bp"]
        llm.remove_model("twin")
        assert answer(llm, "p") == alone["p"]
        llm.remove_model("p")
        wait_for(lambda: len(pool_of(llm).bases.all_engines()) == 1)


def test_load_weights_moves_only_the_adapter(folders, modules, saved, alone, loads, tmp_path):
    module = save_adapter(folders["a"], tmp_path, 7)
    with LLM(module, **OPTIONS) as llm:
        for name, weights, config in (
            ("q", modules["q"], None),
            ("r", saved / "r", None),
            ("p", get_peft_model_state_dict(modules["p"]), modules["p"].peft_config["default"]),
            ("p", modules["p"], None),
        ):
            llm.load_weights(weights, config=config)
            assert answer(llm) == alone[name]
        llm.load_weights(get_peft_model_state_dict(module))
        assert loads == ["load_engine"]
        with LLM(tmp_path, **OPTIONS) as fresh:
            assert answer(llm) == answer(fresh)

        loads.clear()
        module.base_model.model.transformer.h[1].mlp.c_fc.weight.data[5] += 1  # which PyTorch does not note
        llm.load_weights(module)
        torch.testing.assert_close(torch.from_numpy(llm.logits(IDS)[0]), oracle_logits(module, IDS)[-1])
        assert loads == ["stage_weights"]


def test_an_adapters_state_dict_is_refused_where_it_could_be_misread(llm, modules, saved, alone):
    states = {name: get_peft_model_state_dict(module) for name, module in modules.items()}
    configs = {name: module.peft_config["default"] for name, module in modules.items()}
    llm.add_model("p", saved / "p")
    llm.add_model("dora", saved / "dora")
    (merged := copy.deepcopy(modules["p"])).merge_adapter()
    llm.add_model("merged", merged)
    for model, state, config, message in (
        (None, "p", None, "pass its LoraConfig too"),
        ("p", "q", None, "not the 2 of the served adapter"),
        ("p", "r", configs["p"], "its config and its base imply"),
        ("p", "dora", configs["dora"], "must be merged"),
        ("p", "p", 3, "is a LoraConfig"),
        ("p", "p", modules["p"].peft_config, "is a LoraConfig"),
        ("dora", "p", configs["p"], "served adapter is merged"),
        ("merged", "p", configs["p"], "served adapter is merged"),
    ):
        with pytest.raises(StartupError, match=message):
            llm.load_weights(states[state], model=model, config=config)
    assert answers(llm, [None, "p", "dora"]) == [alone[name] for name in ("a", "p", "dora")]


def test_a_bad_change_is_refused_by_name_and_changes_nothing(llm, saved, alone, tmp_path):
    llm.add_model("p", saved / "p")
    cut = shutil.copytree(saved / "q", tmp_path / "cut")
    os.truncate(cut / "adapter_model.safetensors", 3000)
    for name, source, options, message in (
        ("p", cut, {}, "adapter_model.safetensors"),
        ("p", tmp_path / "none", {}, "does not exist"),
        ("p", saved / "q", {"threads": 1}, "a model takes only"),
        ("p", 3, {}, "a model is a path"),
        ("p", None, {}, "models.p.model"),
        ("a", saved / "q", {}, "call load_weights"),
        ("x,y", saved / "q", {}, "no comma"),
    ):
        with pytest.raises(StartupError, match=message):
            llm.add_model(name, source, **options)
    for name, message in (("a", "default model"), ("none", "none"), (None, "is a string")):
        with pytest.raises(InvalidRequest, match=message):
            llm.remove_model(name)
    assert (llm.models, answer(llm, "p")) == (["a", "p"], alone["p"])


@pytest.mark.parametrize("change", ["replace", "remove"])
def test_a_call_ends_on_the_version_that_it_began_with(llm, saved, alone, change):
    def prompts():
        yield IDS
        llm.add_model("p", saved / "q") if change == "replace" else llm.remove_model("p")
        yield from [IDS] * 300

    llm.add_model("p", saved / "p")
    old = weakref.ref(pool_of(llm).versions()["p"].adapter)
    choices = llm.generate(prompts(), model="p", max_tokens=6, temperature=0, logprobs=0)
    assert {tuple(choice.logprobs.token_logprobs) for choice in choices} == {alone["p"]}
    if change == "replace":
        assert answer(llm, "p") == alone["q"]
    else:
        with pytest.raises(InvalidRequest, match="'p'"):
            answer(llm, "p")
    assert answer(llm) == alone["a"]
    wait_for(lambda: not old())


@pytest.mark.parametrize("weights", ["r", "dora"])
def test_weights_that_wait_do_not_undo_a_later_change(llm, saved, alone, weights):
    llm.add_model("p", saved / "p")
    with staged_weights(llm._runtime, saved / weights, "p") as commit:
        llm.add_model("p", saved / "q")
        with pytest.raises(StartupError, match="replaced or removed"):
            commit()
    assert answer(llm, "p") == alone["q"]


def test_an_adapter_gets_the_weights_that_its_bases_folder_now_means(folders, tmp_path):
    own = shutil.copytree(folders["a"], tmp_path / "base")
    save_adapter(own, tmp_path / "adapter", 0)
    torch.save(GPT2LMHeadModel.from_pretrained(own).state_dict(), own / "pytorch_model.bin")
    (own / "model.safetensors").unlink()
    with LLM(own, **OPTIONS) as llm:
        shutil.copy(f"{folders['b']}/model.safetensors", own)
        llm.add_model("x", tmp_path / "adapter")
        with LLM(tmp_path / "adapter", **OPTIONS) as fresh:
            assert answer(llm, "x") == answer(fresh)


def test_a_model_dir_that_does_not_exist_gets_a_warning_and_a_name_must_be_text(folders, tmp_path):
    with pytest.warns(RuntimeWarning, match="typo exists"):
        llm = LLM(folders["a"], model_dir=tmp_path / "typo", **OPTIONS)
    with llm, pytest.raises(InvalidRequest, match="is a string"):
        llm.tokenize("a", model=["x"])


def test_names_that_come_and_go_leave_nothing_behind(llm, folders, saved):
    kinds = {"Version", "Served", "Base", "Adapter", "SavedAdapter", "Engine", "OpenedTokenizer", "Weights"}

    def objects():
        gc.collect()
        return [each for each in gc.get_objects() if type(each).__name__ in kinds]

    earlier = objects()  # kept, or what other tests have left might go meanwhile

    def held():
        return (
            len(objects()) - len(earlier),
            len(os.listdir("/dev/fd")),
            pool_of(llm).bases._adapter_file._end,
        )

    def cycle(count):
        for index in range(count):
            for source in (saved / "p", folders["b"] if index == 1 else saved / "q"):
                llm.add_model(f"{count}-{index}", source)
                answer(llm, f"{count}-{index}")
            llm.remove_model(f"{count}-{index}")
        answer(llm)
        wait_for(lambda: len(pool_of(llm).bases._open) == 1)

    cycle(3)
    before = held()
    cycle(20)
    assert (held(), list(pool_of(llm).figures())) == (before, ["a"])


@pytest.mark.parametrize("disk", ["free", "full"])
def test_the_budget_covers_adapters_and_evicted_ones_come_back_as_they_were(
    folders, saved, alone, tmp_path, monkeypatch, disk
):
    if disk == "full":
        monkeypatch.setattr(adapter_file, "nameless_file", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    names, budget, most = [str(index) for index in range(10)], ONE_MODEL + ADAPTER_BYTES, []
    with LLM(folders["a"], model_memory_bytes=budget, **OPTIONS) as llm:
        for name in names:
            llm.add_model(name, shutil.copytree(saved / "p", tmp_path / name))
            shutil.rmtree(tmp_path / name)
        engine, versions = pool_of(llm).default.engine, pool_of(llm).versions().values()
        real = engine.step
        engine.step = lambda: (most.append(sum(a.nbytes for v in versions if (a := v.adapter))), real())[1]
        assert answers(llm, names * 3) == [alone["p"]] * 30
        assert ADAPTER_BYTES / 2 < max(most) <= ADAPTER_BYTES
        assert pool_of(llm).stats()["evictions"] > 10
        with pytest.raises(StartupError, match=r"weights of r take .* model_memory_bytes"):
            llm.add_model("r", saved / "r")


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_adapters_of_two_bases_take_turns_though_a_bases_files_are_gone(
    folders, modules, saved, kernels, tmp_path
):
    copy, names = shutil.copytree(folders["b"], tmp_path / "copy"), ["p", "q", None] * 2
    budget = ONE_MODEL * 7 // 4
    with LLM(folders["a"], model_memory_bytes=budget, kernels=kernels, **OPTIONS) as llm:
        llm.add_model("p", saved / "p")
        first = [answer(llm, "p"), None, answer(llm)]
        llm.add_model("q", saved / "q", base_model=copy)
        first[1] = answer(llm, "q")
        shutil.rmtree(copy)
        assert [answer(llm, name) for name in names] == first * 2
        assert pool_of(llm).stats()["evictions"] >= 4


def test_a_pickle_has_the_models_as_they_are_now(folders, modules, saved, alone, tmp_path):
    served, own = tmp_path / "served", shutil.copytree(saved / "q", tmp_path / "own")
    shutil.copytree(saved / "r", served / "r")
    with LLM(folders["a"], models={"x": saved / "p", "y": saved / "p"}, model_dir=served, **OPTIONS) as llm:
        llm.add_model("x", own)
        llm.remove_model("y")
        with pytest.raises(InvalidRequest, match="remove it from that folder"):
            llm.remove_model("r")
        with pickle.loads(pickle.dumps(llm)) as twin:
            assert (twin.models, answers(twin, ["x", "r"])) == (["a", "x", "r"], [alone["q"], alone["r"]])
        shutil.copytree(saved / "p", own, dirs_exist_ok=True)
        with pytest.raises(StartupError, match="files of x have changed"):
            answer(pickle.loads(pickle.dumps(llm)))
        llm.add_model("x", modules["p"])
        with pytest.raises(TypeError, match="x's weights came from memory"):
            pickle.dumps(llm)

        shutil.copytree(saved / "p", served / "new")
        shutil.rmtree(served / "r")
        wait_for(lambda: llm.models == ["a", "x", "new"])
        assert answer(llm, "new") == alone["p"]

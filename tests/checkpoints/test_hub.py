"""Models on the hub: each revision is resolved once, and errors that pass are retried."""

import errno
import json
import logging
import shutil
import socket
import threading
import time
import traceback
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from gpt2_serve.cluster.local import startup_error_in
from gpt2_serve.errors import StartupError
from gpt2_serve.library.changes import add_model
from gpt2_serve.models import hub as client
from gpt2_serve.models import model_files
from gpt2_serve.models.spec import GPT2_TOKENIZER, pinned, resolve, tokenizer_source
from gpt2_serve.services.generator.load import open_model
from gpt2_serve.services.hosted.encoder import fetch_checkpoint
from gpt2_serve.services.hosted.pretrained import fetch_model
from gpt2_serve.settings import Settings
from tests.checkpoints import saved
from tests.checkpoints.mock_hub import DROP, SILENCE, MockHub
from tests.checkpoints.runtimes import save
from tests.checkpoints.test_lora import save_adapter, save_other_model
from tests.checkpoints.test_trainers import save_shards
from tests.models import open_checkpoint, oracle_logits

BASE = "someone/base"


@pytest.fixture
def hub(base, tmp_path_factory, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.002,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "FIRST_WAIT_S", 0)
        monkeypatch.setattr(model_files, "FIRST_PAUSE_S", 0)
        server.sleep = Mock()  # the client's own pauses
        monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(time, wraps=time, sleep=server.sleep))
        server.push(BASE, base[1])
        yield server
        server.shutdown()


@pytest.fixture
def adapter(tmp_path):
    module = "base_model.model.transformer.h.0.attn.c_attn"
    weights = {f"{module}.lora_A.weight": torch.ones(8, 12), f"{module}.lora_B.weight": torch.ones(36, 8)}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "base_model_name_or_path": BASE})
    )
    return tmp_path


def asked(hub, part):
    return sum(part in path for path in hub.requests)


def test_adapters_find_their_base_once_under_any_of_its_names(hub, adapter, base, started, tmp_path_factory):
    commit = hub.heads["other/name"] = hub.push(BASE, Path(save(base[0], tmp_path_factory.mktemp("base"))))
    runtime = started(BASE)
    hub.requests.clear()
    for index, own in enumerate(2 * [{}, {"base_revision": commit}, {"base_model": "other/name"}]):
        add_model(runtime, str(index), adapter, own)
    assert (hub.requests, len(runtime.pool.engines())) == (["/other/name/resolve/main/config.json"], 1)


def test_all_of_a_models_files_come_from_one_commit(hub):
    assert [path.parent.name for path in open_checkpoint(BASE).files] == [hub.heads[BASE]]
    assert asked(hub, "/main") == 1


@pytest.mark.parametrize("part", ["/main/config.json", "/tree/"])
def test_passing_errors_are_retried(hub, part):
    hub.faults[part] = [429, 503, DROP]
    assert open_checkpoint(BASE).config.n_embd == 12
    assert hub.faults[part] == []


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (403, 1), (500, client.ATTEMPTS)])
def test_a_refusal_is_not_retried_and_retries_end(hub, status, attempts):
    hub.faults["/"] = [status] * 20
    with pytest.raises(StartupError, match=f"could not be fetched.*{status}"):
        open_checkpoint(BASE)
    assert len(hub.requests) == attempts


@pytest.mark.parametrize(("source", "revision"), [("nobody/nothing", None), (BASE, "v9")])
def test_what_does_not_exist_is_asked_for_once(hub, source, revision):
    with pytest.raises(StartupError, match="NotFound"):
        open_checkpoint(source, revision)
    assert len(hub.requests) == 1


def test_a_full_disk_is_not_blamed_on_the_hub(hub, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", Mock(side_effect=full))
    with pytest.raises(StartupError, match=f"cannot be saved in {constants.HF_HUB_CACHE}: No space left"):
        open_checkpoint(BASE)


@pytest.mark.parametrize("fault", [503, DROP])
def test_a_cached_copy_is_used_at_once_when_the_hub_fails(hub, adapter, fault):
    hub.push("someone/lora", adapter)
    files = open_checkpoint("someone/lora").files
    hub.requests, hub.faults["/"] = [], [fault] * 20
    assert open_checkpoint("someone/lora").files == files
    assert len(hub.requests) == 2  # one for the adapter, and one for its base


def test_a_hub_adapters_tokenizer_is_found_without_any_weights(hub, adapter):
    hub.push("someone/lora", adapter)
    assert tokenizer_source(Settings(model="someone/lora")) == (BASE, hub.heads[BASE])
    assert not asked(hub, ".safetensors")


@pytest.mark.filterwarnings("ignore::UserWarning:peft.*")
def test_an_adapter_beside_a_whole_model_takes_the_base_that_it_names(hub, base, tmp_path):
    folder, both = tmp_path / "both", "someone/both"
    save_adapter((base[0], BASE), folder)
    alone = save_other_model(folder)
    hub.push(both, folder)
    saved.assert_computes(oracle_logits(AutoModelForCausalLM.from_pretrained(both), saved.IDS), both)
    assert pinned(Settings(model=both)).base_revision == hub.heads[BASE]
    assert pinned(Settings(model=str(folder))).base_revision is None

    together = oracle_logits(AutoModelForCausalLM.from_pretrained(folder), saved.IDS)
    saved.assert_computes(together, both, base_model=both)
    snapshot_download(both, local_dir=tmp_path / "copy")
    saved.assert_computes(alone, tmp_path / "copy" / "model.safetensors")


def test_a_repository_with_no_config_loads_its_one_file(hub, tmp_path):
    state = saved.nanogpt_state()
    saved.save_nanogpt(state, tmp_path).with_name("meta.pkl").touch()
    commit = hub.push("someone/nano", tmp_path)
    assert tokenizer_source(Settings(model="someone/nano"))[0].endswith(f"{commit}/meta.pkl")
    assert not asked(hub, "ckpt.pt")
    saved.assert_computes(saved.nanogpt_logits(state), "someone/nano")
    hub.faults["/"] = [DROP] * 20
    assert [path.name for path in open_checkpoint("someone/nano").files] == ["ckpt.pt"]
    assert len(hub.faults["/"]) == 18  # it asked for the commit, and for its files
    assert model_files.fetch("someone/nano", None, ["meta.pkl"]).name == commit


@pytest.mark.parametrize("index", [None, "poems.safetensors.index.json", "model.safetensors.index.json"])
def test_shards_of_any_name_are_downloaded_without_a_trainers_state(hub, base, tmp_path, index):
    save_shards(base, tmp_path, index)
    for name in ("optimizer.pt", "train.bin", "model_ema.pt"):
        (tmp_path / name).write_bytes(b"state")
    hub.push("someone/shards", tmp_path)
    saved.assert_computes(oracle_logits(base[0], saved.IDS), "someone/shards")
    assert not asked(hub, ".pt") + asked(hub, ".bin")


def test_one_of_several_files_is_chosen_from_a_download(hub, base, tmp_path):
    shutil.copy(base[1] / "config.json", tmp_path)
    for name in ("best.pt", "last.pt"):
        torch.save(base[0].state_dict(), tmp_path / name)
    hub.push("someone/two", tmp_path)
    with pytest.raises(StartupError, match=r"hf download someone/two --local-dir DIR.* DIR/best\.pt"):
        open_checkpoint("someone/two")
    snapshot_download("someone/two", local_dir=tmp_path / "DIR")
    saved.assert_computes(oracle_logits(base[0], saved.IDS), tmp_path / "DIR" / "best.pt")


def test_pinned_settings_name_commits_and_outlast_a_push(hub, base, adapter, tmp_path_factory):
    first, lora, gpt2 = hub.heads[BASE], hub.push("someone/lora", adapter), hub.push(GPT2_TOKENIZER, base[1])
    nano = saved.save_nanogpt(saved.nanogpt_state(50304), tmp_path_factory.mktemp("nano"))
    models = {"lora": "someone/lora", "local": adapter, "nano": nano, "gone": "nobody/nothing"}
    settings = pinned(Settings(model=BASE, tokenizer=GPT2_TOKENIZER, models=models))
    each = map(settings.for_model, settings.model_names)
    assert [(one.revision, one.tokenizer_revision, one.base_revision) for one in each] == [
        (first, gpt2, None),
        (lora, None, first),
        (None, None, first),
        (None, gpt2, None),
        (None, None, None),
    ]
    assert (asked(hub, f"{BASE}/resolve/main"), asked(hub, ".safetensors")) == (1, 0)

    hub.push(BASE, base[1])
    hub.requests = []
    assert pinned(settings) == settings
    assert asked(hub, "nobody/nothing") == len(hub.requests)
    assert tokenizer_source(settings.for_model("lora")) == (BASE, first)


def test_a_hub_models_own_tokenizer_is_pinned_unless_it_must_be_fitted_to_the_weights(hub, base, tmp_path):
    settings = pinned(Settings(model=BASE))
    assert (settings.tokenizer, settings.tokenizer_revision) == (BASE, hub.heads[BASE])
    assert resolve(settings).tokenizer == resolve(Settings(model=BASE)).tokenizer
    assert not asked(hub, ".safetensors")

    (shutil.copytree(base[1], tmp_path / "letters") / "meta.pkl").touch()
    hub.push("someone/letters", tmp_path / "letters")
    assert not resolve(pinned(Settings(model="someone/letters"))).tokenizer_is_named


def test_a_fault_in_a_hub_models_tokenizer_shows_before_its_weights_are_downloaded(hub):
    with pytest.raises(StartupError, match="has no tokenizer"):
        open_model(resolve(Settings(model=BASE)))
    assert not asked(hub, ".safetensors")


def test_pinning_asks_nothing_about_folders_and_commits(hub, base):
    settings = Settings(model=str(base[1]), models={"fixed": {"model": BASE, "revision": "c" * 40}})
    assert (pinned(settings), hub.requests) == (settings, [])


@pytest.mark.parametrize("part", ["/main/config.json", "/tree/", "model.safetensors"])
def test_a_server_waits_out_an_outage_and_says_so(hub, adapter, caplog, monkeypatch, part):
    monkeypatch.setattr(client, "ATTEMPTS", 1)
    monkeypatch.setattr(model_files, "logger", logging.getLogger(__name__))
    hub.faults[part] = [429, 503, DROP] * 5
    opened = model_files.waiting_for_hub(lambda: open_checkpoint(str(adapter) if "main" in part else BASE))
    assert (opened.config.n_embd, hub.faults[part]) == (12, [])
    assert f"'{BASE}' is not a folder" in caplog.text.partition("Asking the hub again in 0 s")[2]


def test_a_server_waits_for_no_other_fault_and_not_for_ever(hub, monkeypatch):
    with pytest.raises(StartupError, match="NotFound"):
        model_files.waiting_for_hub(lambda: open_checkpoint("nobody/nothing"))
    assert len(hub.requests) == 1
    monkeypatch.setattr(model_files, "OUTAGE_S", 0.1)
    hub.faults["/"] = [503] * 10_000
    with pytest.raises(StartupError, match="503") as raised:
        model_files.waiting_for_hub(lambda: open_checkpoint(BASE))
    assert "503" in startup_error_in("".join(traceback.format_exception_only(raised.value)))
    assert pinned(Settings(model=BASE), wait_for_hub=True).revision is None


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (socket.gaierror(socket.EAI_AGAIN, "no name server"), True),
        (ConnectionRefusedError(), True),
        (None, False),
    ],
)
def test_a_hub_that_cannot_be_reached_is_an_outage_but_offline_mode_is_not(hub, monkeypatch, error, passes):
    monkeypatch.setattr(client, "ATTEMPTS", 1)
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=error))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", error is None)
    with pytest.raises(StartupError) as raised:
        open_checkpoint(BASE)
    assert model_files.is_outage(raised.value) == passes


def test_the_builder_waits_for_the_default_models_commits_alone(hub, base, adapter):
    hub.push("someone/other", base[1])
    hub.faults = {BASE: [503, DROP, 429] * 3, "someone/other": [503] * 9}
    settings = Settings(model=str(adapter), models={"other": "someone/other"})
    assert pinned(settings).base_revision is None
    settings = pinned(settings, wait_for_hub=True)
    assert (settings.base_revision, settings.models["other"].revision) == (hub.heads[BASE], None)
    assert asked(hub, "someone/other") == 2


def test_the_builder_does_not_wait_for_a_tokenizer_that_it_may_never_need(hub, base, tmp_path):
    folder = shutil.copytree(base[1], tmp_path / "own")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"block_size": 8}))
    hub.push("someone/own", folder)
    hub.faults = {GPT2_TOKENIZER: [503] * 100}
    assert pinned(Settings(model="someone/own"), wait_for_hub=True).revision == hub.heads["someone/own"]
    assert asked(hub, GPT2_TOKENIZER) == 1


@pytest.mark.parametrize("part", ["/tree/", "model.safetensors"])
@pytest.mark.parametrize("headers", [{"Retry-After": "3600"}, {"RateLimit": '"api";r=0;t=280'}], ids=str)
def test_a_download_fails_rather_than_pause_for_minutes(hub, part, headers):
    hub.faults[part], hub.fault_headers = [429] * 100, headers
    with pytest.raises(StartupError, match="could not be fetched") as raised:
        open_checkpoint(BASE)
    assert model_files.is_outage(raised.value)
    hub.sleep.assert_not_called()


def test_a_short_pause_is_made_and_so_is_any_in_another_librarys_download(hub):
    hub.faults["/tree/"], hub.fault_headers = [429], {"Retry-After": "3"}
    model_files.fetch(BASE, None, ["config.json"])
    hub.faults["/"], hub.fault_headers = [429, 429], {"Retry-After": "3600"}
    hf_hub_download(BASE, "model.safetensors")
    assert [call.args for call in hub.sleep.call_args_list] == [(4,), (3601,)]


def test_a_list_of_files_that_never_comes_is_asked_for_again(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.faults["/tree/"] = [SILENCE]
    assert (model_files.fetch(BASE, None, ["config.json"]) / "config.json").is_file()
    assert asked(hub, "/tree/") >= 2


@pytest.mark.parametrize("encoder", [False, True])
def test_a_hosted_model_comes_from_one_commit_and_without_other_formats(hub, base, tmp_path, encoder):
    folder = shutil.copytree(base[1], tmp_path / "model")
    for name in ("onnx", "pool"):
        shutil.copytree(base[1], folder / name, ignore=shutil.ignore_patterns("*.safetensors", "gen*"))
    modules = {"Transformer": "", "Pooling": "pool"}
    listed = [
        {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    hub.push("someone/hosted", folder)
    found, _ = fetch_checkpoint("someone/hosted") if encoder else fetch_model("someone/hosted", None)
    assert [path.parent.name for path in found.glob("*/*")] == ["pool"] * encoder
    assert asked(hub, "/main") == 1

"""What counts as a model in `model_dir`, and as a change of one."""

import asyncio
import logging
import os
import shutil
from types import SimpleNamespace

import pytest

from gpt2_serve.errors import ModelNotFound, StartupError
from gpt2_serve.models import catalog as module
from gpt2_serve.models import model_dir
from gpt2_serve.models.catalog import Catalog
from gpt2_serve.models.model_dir import QUIET_S, wait_until_written
from gpt2_serve.settings import ModelEntry, load_settings

WEIGHTS = "model.safetensors"


class Clock:
    """Stands in for `time`. It starts at the real time, which is that of the files."""

    def __init__(self):
        self.ahead_s, self.on_sleep = 0.0, lambda: None

    def time(self, real=module.time.time):
        return real() + self.ahead_s

    def monotonic(self):
        return self.ahead_s

    def sleep(self, seconds):
        self.ahead_s += seconds
        self.on_sleep()


@pytest.fixture(autouse=True)
def own_logger(monkeypatch):
    """Once Serve has set up its logger, caplog hears nothing from that."""
    monkeypatch.setattr(module, "logger", logging.getLogger(__name__))


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", clock := Clock())
    monkeypatch.setattr(model_dir, "time", clock)
    return clock


def put(root, *files, content="x"):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(content)


@pytest.fixture
def watched(tmp_path, clock):
    """A catalog of the model `a`. `poll` returns what it has reported since the last."""
    put(tmp_path, f"a/{WEIGHTS}", "a/config.json")
    clock.time = lambda: 0  # the volume's clock is far ahead, so only two equal looks show a file to be quiet
    catalog, events = Catalog(load_settings({"model_dir": str(tmp_path)})), []
    catalog.follow(
        lambda name, *_: events.append(f"set {name}"), lambda name: events.append(f"remove {name}")
    )

    def poll(after_s=module.POLL_S + 0.01):
        clock.ahead_s += after_s
        runner.run(catalog.relist())
        runner.run(catalog.look("a"))
        return [events.pop(0) for _ in list(events)]

    with asyncio.Runner() as runner:
        assert poll() == ["set a"]
        yield SimpleNamespace(catalog=catalog, poll=poll, run=runner.run)
    catalog.close()


def test_of_what_people_put_there_only_models_are_served(tmp_path, caplog):
    served = ["<b>é 🙂", "a.old", "checkpoint-500", "run.pt", "temp-0.7"]
    refused = {
        ".hidden": "hidden or temporary",
        "tmp-checkpoint-1000": "hidden or temporary",
        "tmpab3_x9zq": "hidden or temporary",
        "a.partial": "hidden or temporary",
        "a,b": "no comma",
        "line\nbreak": "control character",
        "x" * 101: "limit of 100 bytes",
        "tgi": "chat clients",
    }
    put(
        tmp_path,
        *(
            name if name.endswith(".pt") else f"{name}/{WEIGHTS}"
            for name in (*served, *refused, "base", "named")
        ),
    )
    put(
        tmp_path,
        "README.md",
        "optimizer.pt",
        "training_args.bin",
        "runs/events",
        f"run/checkpoint-5/{WEIGHTS}",
    )
    put(tmp_path, os.fsdecode(b"\xff/") + WEIGHTS)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to("loop")
    args = {"model_dir": str(tmp_path), "served_model_name": "base", "models": {"named": "/elsewhere"}}
    catalog = Catalog(load_settings(args))
    assert catalog.names == ("base", "named", *served)
    assert catalog.get("named").entry.model == "/elsewhere"
    for name, reason in (refused | {"run": "only training checkpoints"}).items():
        with pytest.raises(ModelNotFound, match=reason):
            catalog.served_name(name)
    assert "'base' in model_dir is not served, since the default model has that name" in caplog.text
    assert "'named' in model_dir is not served, since another model has that name" in caplog.text
    assert all(record.message.isprintable() for record in caplog.records)


def test_a_request_names_only_what_is_listed(watched, tmp_path, monkeypatch):
    put(tmp_path, f"a/inner/{WEIGHTS}")
    looked = []
    monkeypatch.setattr(module, "look_at", lambda path, _: looked.append(path))
    for name in ("a/inner", "a/", "./a", "..", str(tmp_path / "a"), f"../{tmp_path.name}/a", "a\0"):
        watched.run(watched.catalog.look(name))
        with pytest.raises(ModelNotFound):
            watched.catalog.served_name(name)
    assert looked == []


def test_a_copy_counts_once_it_is_quiet_and_a_log_never_does(watched, tmp_path):
    put(tmp_path, "a/train.log", "a/README.md")
    assert watched.poll() + watched.poll(9) == []
    put(tmp_path, "a/config.json", content="new")
    for size in range(4):
        put(tmp_path, f"a/.{WEIGHTS}.Xy12ab", content="x" * size)
        assert watched.poll() == []
    os.replace(tmp_path / f"a/.{WEIGHTS}.Xy12ab", tmp_path / "a" / WEIGHTS)
    assert [watched.poll(), watched.poll(), watched.poll(), watched.poll()] == [[], [], ["set a"], []]


def test_a_folder_may_vanish_for_a_moment(watched, tmp_path):
    os.rename(tmp_path / "a", tmp_path / ".away")
    assert watched.poll() == []
    os.rename(tmp_path / ".away", tmp_path / "a")
    assert watched.poll() + watched.poll(9) == []
    shutil.rmtree(tmp_path / "a")
    assert [watched.poll(), watched.poll(QUIET_S)] == [[], ["remove a"]]
    put(tmp_path, f"a/{WEIGHTS}")
    assert watched.poll() == ["set a"]


def test_a_swapped_link_is_a_change_though_sizes_and_times_are_equal(watched, tmp_path):
    for version in (".v1", ".v2"):
        shutil.copytree(tmp_path / "a", tmp_path / version)
    shutil.rmtree(tmp_path / "a")
    for version in (".v1", ".v2", ".v1"):
        (tmp_path / ".new").symlink_to(version)
        os.replace(tmp_path / ".new", tmp_path / "a")
        assert watched.poll() + watched.poll(QUIET_S) == ["set a"]


def test_a_volume_that_cannot_be_read_removes_nothing(watched, monkeypatch, caplog):
    def stale(path):
        raise OSError(116, "Stale file handle")

    monkeypatch.setattr(module.os, "listdir", stale)
    assert watched.poll() + watched.poll(9) + watched.poll(9) == []
    assert caplog.text.count("model_dir cannot be read") == 1


def test_an_idle_poll_looks_into_few_folders_and_the_limit_holds(tmp_path, monkeypatch):
    put(tmp_path, *(f"{i:03}/{WEIGHTS}" for i in range(100)))
    monkeypatch.setattr(module, "MAX_MODELS", 99)
    monkeypatch.setattr(module, "POLL_S", 0)
    catalog, look, looked = Catalog(load_settings({"model_dir": str(tmp_path)})), module.look_at, []
    with pytest.raises(ModelNotFound, match="the limit is 99 models"):
        catalog.served_name("099")
    monkeypatch.setattr(module, "look_at", lambda *arguments: looked.append(arguments[0]) or look(*arguments))
    sizes, take = [], catalog._take

    async def seven_polls():
        watching = asyncio.create_task(catalog.watch())
        catalog._take = lambda *found: (
            take(*found),
            sizes.append(len(found[1])),
            sizes[6:] and watching.cancel(),
        )
        await asyncio.wait([watching])

    asyncio.run(seven_polls())
    assert (max(sizes), len(set(looked))) == (module.LOOKS_A_POLL, 100)


def test_the_setting_models_hides_a_folder_until_it_drops_the_name(watched):
    watched.catalog.configure({"a": ModelEntry(model="/elsewhere")})
    assert (watched.poll(), watched.catalog.get("a").entry.model) == (["set a"], "/elsewhere")
    watched.catalog.configure({})
    assert watched.poll() == ["remove a", "set a"]


def test_a_load_waits_for_files_that_are_being_written_but_not_for_ever(tmp_path, clock):
    put(tmp_path, f"a/{WEIGHTS}")
    clock.time = lambda: 0
    wait_until_written(str(tmp_path / "a"))
    assert clock.ahead_s == QUIET_S
    clock.on_sleep = lambda: put(tmp_path, f"a/{WEIGHTS}", content="x" * int(100 * clock.ahead_s))
    with pytest.raises(StartupError, match="still being written"):
        wait_until_written(str(tmp_path / "a"))

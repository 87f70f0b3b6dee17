"""A user's pipeline, and `map_shards`, on a real cluster. Ray pickles the local functions by value."""

import itertools
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from gpt2_serve.cluster import shards
from gpt2_serve.cluster.connection import connected
from gpt2_serve.cluster.local_node import OBJECT_STORE_BYTES
from gpt2_serve.cluster.shards import map_shards
from gpt2_serve.errors import LimitExceeded, StartupError
from tests.loopback import ROOT, free_port, wait_for
from tests.ray_private import worker_node


def test_the_manuals_pipeline_gives_the_llms_bits(two_nodes, tiny_folder, llm, tmp_path, monkeypatch):
    texts = [f"Text number {number} of the corpus." for number in range(40)]
    (tmp_path / "corpus").mkdir()
    for part in range(2):
        pq.write_table(pa.table({"text": [*texts[part::2], None]}), tmp_path / "corpus" / f"{part}.parquet")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/ray-data.md").read_text(), re.S)[1]
    for old, new in {"openai-community/gpt2": tiny_folder, "/data": tmp_path}.items():
        example = example.replace(old, str(new))
    monkeypatch.setattr(ray.data.DataContext.get_current(), "enable_progress_bars", False)
    exec(example, {})

    rows = pq.read_table(tmp_path / "scored").to_pylist()
    assert sorted(row["error"] or "" for row in rows) == [""] * 40 + ["The text is null."] * 2
    expected = {text: score.perplexity for text, score in zip(texts, llm.score(texts), strict=True)}
    assert {row["text"]: row["perplexity"] for row in rows} == expected | {None: None}


def test_both_nodes_share_one_file_and_a_killed_worker_loses_and_doubles_nothing(
    two_nodes, tiny_folder, llm, tmp_path
):
    """Workers hold the shards from 12 on until the kill, so that it falls part-way at any speed."""
    count, killed, log = 40, tmp_path / "killed", tmp_path / "begun"

    def reader():
        for number in range(count):
            (tmp_path / "read").write_text(str(number))
            yield number, ray.get_runtime_context().get_node_id(), bytes(1 << 20)

    def make_worker(settings):
        from gpt2_serve import LLM

        model, node = LLM(tiny_folder, **settings), ray.get_runtime_context().get_node_id()
        (tmp_path / f"actor-{node}").touch()
        wait_for(lambda: len(list(tmp_path.glob("actor-*"))) == 2)

        def work(shard):
            number, read_on, _ = shard
            with log.open("a") as file:
                print(number, file=file)
            wait_for(lambda: number < 12 or killed.exists())
            text = model.generate(f"Shard {number}", max_tokens=4, seed=number)[0].text
            return {
                "number": number,
                "text": text,
                "read_on": read_on,
                "node": node,
                "pid": os.getpid(),
            } | settings

        return work

    with closing(map_shards([reader], make_worker, "auto")) as results:
        before = list(itertools.islice(results, 8))
        wait_for(lambda: len(log.read_text().split()) > 12)
        assert int((tmp_path / "read").read_text() or 0) < count - 1  # the reader is held back
        os.kill(before[0]["pid"], signal.SIGKILL)
        killed.touch()
        done = before + list(results)

    assert sorted(each["number"] for each in done) == list(range(count))
    for each in done:
        number = each["number"]
        assert each["text"] == llm.generate(f"Shard {number}", max_tokens=4, seed=number)[0].text
    assert {each["node"] for each in done} == set(two_nodes.nodes)
    assert {(each["read_on"], each["threads"], each["device"]) for each in done} == {
        (two_nodes.nodes[0], 1, "cpu")
    }
    begun = log.read_text().split()
    assert all(begun.count(str(each["number"])) == 1 for each in before)


def test_a_lost_node_loses_and_doubles_nothing(two_nodes, tmp_path):
    """Until the third node is killed, only its actor works. So it dies with shards in hand."""

    def work(number):
        node = ray.get_runtime_context().get_node_id()
        wait_for(lambda: node not in two_nodes.nodes or (tmp_path / "killed").exists(), seconds=600)
        return number, bytes(1 << 20)

    options = {"object_store_memory": OBJECT_STORE_BYTES, "dashboard_agent_listen_port": free_port()}
    with worker_node(num_cpus=1, num_gpus=0, **options) as kill:
        wait_for(lambda: ray.available_resources().get("CPU") == 3)
        with closing(map_shards([lambda: range(40)], lambda _: work, "cpu")) as results:
            before = list(itertools.islice(results, 3))
            kill()
            (tmp_path / "killed").touch()
            assert sorted(number for number, _ in (*before, *results)) == list(range(40))
    wait_for(lambda: ray.cluster_resources()["CPU"] == 2)


def test_a_failure_reaches_the_driver_as_itself(two_nodes):
    def work(_):
        raise LimitExceeded("Too many.", "top")

    with pytest.raises(LimitExceeded, match=r"^Too many.$") as raised:
        list(map_shards([lambda: iter(range(1000))], lambda _: work, "cpu"))
    assert (raised.type, raised.value.param) == (LimitExceeded, "top")


BUSY = """
import os, pathlib, sys, time
from gpt2_serve.cluster.connection import connected

def work(_):
    try:  # the first to begin fails on request. Shard 0 may be queued behind others, which never end
        (begun := pathlib.Path(folder, "begun")).mkdir()
    except FileExistsError:
        (begun / str(os.getpid())).touch()
        time.sleep(600)
    while not (begun.parent / "fail").exists():
        time.sleep(0.1)
    raise OSError("No room.")

folder = sys.argv[2]
try:
    with connected(sys.argv[1]):
        from gpt2_serve.cluster.shards import map_shards
        list(map_shards([lambda: iter(range(1000))], lambda _: work, "cpu"))
except (KeyboardInterrupt, OSError) as error:
    print(type(error).__name__)
"""


@pytest.mark.parametrize("cause", ["KeyboardInterrupt", "OSError"])
def test_ctrl_c_or_a_failure_stops_actors_that_are_busy(two_nodes, tmp_path, cause):
    with subprocess.Popen(
        [sys.executable, "-c", BUSY, two_nodes.address, tmp_path],
        env=two_nodes.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as driver:
        try:
            wait_for(lambda: any(tmp_path.glob("begun/*")), seconds=300)
            if cause == "OSError":
                (tmp_path / "fail").touch()
            else:
                driver.send_signal(signal.SIGINT)
            assert driver.communicate(timeout=120)[0] == f"{cause}\n"
        finally:
            driver.kill()
    wait_for(lambda: not any(psutil.pid_exists(int(file.name)) for file in tmp_path.glob("begun/*")))


JOIN = """
import sys
from gpt2_serve.cluster.connection import connected
from gpt2_serve.errors import StartupError

def reader():
    yield 1
    open("/no/such/file")

try:
    with connected(sys.argv[1]):
        from gpt2_serve.cluster.shards import map_shards
        list(map_shards([reader], lambda settings: str, "auto"))
except (FileNotFoundError, StartupError) as error:
    print(type(error).__name__, error)
"""


def join(cluster, **variables):
    command = [sys.executable, "-c", JOIN, cluster.address]
    done = subprocess.run(command, env=cluster.environment | variables, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_driver_that_joins_shows_only_its_readers_error(two_nodes):
    assert join(two_nodes) == "FileNotFoundError [Errno 2] No such file or directory: '/no/such/file'\n"


def test_a_driver_with_no_token_is_refused_in_one_line(two_nodes, tmp_path):
    assert re.fullmatch(
        r"StartupError the token .* is missing or wrong.*\n", join(two_nodes, HOME=str(tmp_path))
    )


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "no Ray cluster answers at 127.0.0.1"),
        ("ray://127.0.0.1:{port}", "Ray Client"),
        ("http://127.0.0.1:{port}", "dashboard"),
        ("local", "host:port"),
    ],
)
def test_an_address_that_cannot_be_joined_is_refused(address, message):
    with pytest.raises(StartupError, match=message), connected(address.format(port=free_port())):
        pass


def test_an_actor_that_is_slow_to_give_a_result_is_not_given_up(two_nodes, tmp_path, monkeypatch):
    """The watch's clock moves only when it is told to, and each move is over half of the time allowed."""
    now, heard = [0.0], []
    monkeypatch.setattr(shards, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def hear_and_let_time_pass(watchdog, name, value):
        object.__setattr__(watchdog, name, value)
        if name == "_heard_at":
            now[0] += 6
            heard.append(True)
            if len(heard) == 4:
                (tmp_path / "go").touch()

    monkeypatch.setattr(shards._Watchdog, "__setattr__", hear_and_let_time_pass)

    def work(_):
        return wait_for((tmp_path / "go").exists)

    assert list(map_shards([lambda: [0]], lambda _: work, "cpu", actor_wait_s=10)) == [True]

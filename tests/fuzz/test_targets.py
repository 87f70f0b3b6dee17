"""Runs each fuzz target on its seeds, and on the inputs that have shown a fault. It needs no atheris."""

import contextlib
import io
import pickle
import random
import tracemalloc

import pytest

from gpt2_serve.models.pickles import unpickle
from gpt2_serve.text.vocabulary import read_characters
from tests.fuzz import routes
from tests.fuzz.findings import FINDINGS
from tests.fuzz.mutator import JsonMutator
from tests.fuzz.targets import TARGETS, lines, opened

pytestmark = pytest.mark.filterwarnings("ignore:Detected pickle protocol")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with routes.serving(tmp_path_factory.mktemp("fuzz")) as server:
        yield server


@pytest.fixture
def open_target(request, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def open_target(name):
            if TARGETS[name] == "routes":  # they share one server
                server = request.getfixturevalue("server")
                monkeypatch.setattr(routes, "serving", lambda _: contextlib.nullcontext(server))
            return stack.enter_context(opened(name, tmp_path))

        yield open_target


@pytest.mark.parametrize("name", TARGETS)
def test_seeds(open_target, name):
    check, seeds = open_target(name)
    assert seeds
    for seed in seeds:
        check(seed)


@pytest.mark.parametrize(("name", "data"), FINDINGS)
def test_findings(open_target, name, data):
    open_target(name).check(data)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: unpickle(io.BytesIO(path.read_bytes())),
        lambda path: read_characters(path.read_bytes()),
    ],
)
def test_a_few_bytes_of_pickle_cannot_fill_the_memory(read, tmp_path):
    (path := tmp_path / "meta.pkl").write_bytes(b"\x80\x02Nr" + (1 << 20).to_bytes(4, "little") + b".")
    tracemalloc.start()
    try:
        with pytest.raises((pickle.UnpicklingError, ValueError)):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_error_about_a_batch_file_quotes_its_text_as_it_is(server):
    _, (reply,) = server.upload(lines({"custom_id": "a", "method": "The body at line 1 column"}))
    assert "'The body at line 1 column'" in reply["error"]["message"]


def test_the_mutator_changes_only_the_json_and_borrows_from_seeds_of_the_same_kind():
    mutator, chance = JsonMutator([lines("/a", {"x": 1}), lines("/b", {"y": 1})]), random.Random(0)
    found = {mutator.mutate(lines("/a", {}, "end"), chance) for _ in range(50)}
    found |= {mutator.mutate(lines("/a", {"z": 1}, "end"), chance) for _ in range(50)}
    assert lines("/a", {"z": 1, "x": 1}, "end") in found
    assert all(each.startswith(b"/a\n") and each.endswith(b"\nend") and b'"y"' not in each for each in found)

"""Too little memory gets one line that says so."""

import errno
import subprocess
import sys
import threading

import pytest

from gpt2_serve import LLM, StartupError
from gpt2_serve.cli.terminal import exit_status
from gpt2_serve.engine.model import Model
from gpt2_serve.machine.shortage import shortage
from tests.cli.running import COMMAND


def caused_by(cause):
    error = StartupError("model.safetensors is damaged")
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (MemoryError(), "there is too little memory."),
        (OSError(errno.ENOMEM, "Out of memory"), "there is too little memory."),
        (
            caused_by(RuntimeError("DefaultCPUAllocator: can't allocate memory")),
            "there is too little memory.",
        ),
        (RuntimeError("can't start new thread"), "a thread cannot start: there is too little memory, or"),
        (ImportError("a.so: failed to map segment from shared object"), "a library cannot be loaded: there"),
        (OSError("it has no number"), "it has no number"),
    ],
)
def test_a_command_ends_with_the_cause(error, line, capsys):
    with pytest.raises(SystemExit, match="1"), exit_status():
        raise error
    assert capsys.readouterr().err.startswith(f"error: {line}")


def test_a_users_text_is_not_taken_for_a_shortage():
    assert shortage(ValueError("no token for 'MemoryError'")) is None


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Model, "__init__", MemoryError()), (threading.Thread, "start", RuntimeError("can't start new thread"))],
)
def test_llm_raises_a_startup_error(tiny_folder, monkeypatch, owner, name, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(StartupError, match="too little memory"):
        LLM(tiny_folder)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
@pytest.mark.parametrize("command", [["score", "--local", "The cat"], ["start"]], ids=["local", "start"])
def test_a_real_limit_gets_one_line(tiny_folder, command):
    limited = ["sh", "-c", 'ulimit -v 409600; exec "$@"', "sh", COMMAND, *command, "--model", tiny_folder]
    done = subprocess.run(limited, capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "too little memory" in line, "allows 400 MiB" in line) == (1, True, True)

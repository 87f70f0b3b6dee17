"""Runs the command line, in this process or as one of its own."""

import csv
import io
import json
import os
import pty
import sys
import threading
from pathlib import Path

from typer.testing import CliRunner

from gpt2_serve.cli.main import app
from tests.cli.stand_in import Reply

COMMAND = str(Path(sys.executable).with_name("gpt2-serve"))


def invoke(url, *arguments, stdin=None, **environment):
    return CliRunner().invoke(
        app,
        list(map(str, arguments)),
        input=stdin,
        env={"GPT2_SERVE_URL": url} | environment,
        catch_exceptions=False,
    )


def json_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def failure(result):
    """The one line of a command that could not go on."""
    assert result.exit_code == 1
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("note: ")]
    assert line.startswith("error: ")
    return line


def refusal(message, status=400, code="invalid_request", param=None, **headers):
    return Reply({"error": {"message": message, "code": code, "param": param}}, status, headers)


class Terminal:
    """A pseudo-terminal, and all that has been shown on it."""

    def __init__(self):
        self._ours, self.theirs = pty.openpty()
        self.shown = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while data := os.read(self._ours, 1 << 16):
                self.shown += data
        except OSError:
            pass

    def type(self, keys):
        os.write(self._ours, keys)

    def close(self):
        os.close(self.theirs)
        self._reader.join()
        os.close(self._ours)
        return self.shown.decode()

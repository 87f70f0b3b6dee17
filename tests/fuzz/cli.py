"""Targets for what the command line reads. Each input gives a result, or an error that names its fault."""

import contextlib
import csv
import gzip
import io
import json
import os
import shutil
from unittest.mock import patch

import httpx

from gpt2_serve.api.sse import event
from gpt2_serve.cli.client import ServerBackend
from gpt2_serve.corpus.files import FileOptions, InputFormat, Quotes
from gpt2_serve.corpus.journal import SHARD_JOURNAL, Run, partial_folder, receipt_path
from gpt2_serve.corpus.reading.corpus import open_corpus
from gpt2_serve.corpus.rows import InputRow, Tally, tidy
from gpt2_serve.corpus.tasks import GenerateTask
from gpt2_serve.corpus.writing.folder import OutputFolder
from gpt2_serve.corpus.writing.formats import choose_format, writer_for
from gpt2_serve.corpus.writing.output import ResumableFile
from gpt2_serve.corpus.writing.text import TextWriter
from gpt2_serve.corpus.writing.writer import Columns
from gpt2_serve.errors import ServeError
from tests.fuzz.targets import Target, lines

FLAGS = {
    "column": {"column": "text"},
    "nested": {"column": "doc.text.0"},
    "groups": {"group_by": ["item"]},
    "ordered": {"group_by": ["item"], "order_by": ["zone"]},
    "context": {"context_column": "item"},
    "lines": {"input_format": InputFormat.text},
    "table": {"input_format": InputFormat.csv},
    "quotes": {"quotes": Quotes.text},
    "utf-16": {"encoding": "utf-16"},
}
ENDINGS = ("csv", "tsv", "jsonl", "txt")
FORMATS = ("jsonl", "csv", "parquet", "xlsx")


@contextlib.contextmanager
def _quietly():
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(ServeError):
        yield


@contextlib.contextmanager
def rows(folder):
    """An input is a line of words, which choose the file's ending, flags and output, and then the file."""

    def check(data):
        first, _, content = data.partition(b"\n")
        words = first.decode("latin-1").split()
        path = folder / f"rows.{next((word for word in words if word in ENDINGS), 'txt')}"
        path.write_bytes(content)
        files = FileOptions([path], **next((FLAGS[word] for word in words if word in FLAGS), {}))
        with _quietly(), open_corpus(files, folder / "out", typed=True) as corpus:
            found = [row for passage in corpus.passages() for row in passage]
            assert len(found) == corpus.num_rows
            assert all(row.error or row.text.strip() for row in found)
            form = choose_format(None, next((form for form in FORMATS if f"to-{form}" in words), None))
            writer = writer_for(form, corpus, GenerateTask({}))
            results = [(row, {"error": row.error} if row.error else {"completion": "a"}) for row in found]
            writer.assemble([writer.encode(results, Tally())], io.BytesIO())

    table = 'item,zone,text\n1,2,"A, ""b""\nc"\n1,1,é\n2,1,d\n'
    objects = [{"item": 1, "zone": 2.0, "text": "A", "doc": {"text": ["b"]}}, {"item": 1, "text": "é"}]
    seeds = [lines(f"csv {flag}", table) for flag in ("", *FLAGS)]
    seeds += [lines(f"jsonl {flag}", *objects, '"c"') for flag in FLAGS]
    seeds += [lines(f"jsonl column to-{form}", *objects) for form in FORMATS]
    seeds += [
        lines("csv to-xlsx", "A title\n\nid;;text\n1;x;a;\n2;;b;\ntext;;id\nc;;3"),
        lines("csv to-parquet", '```csv\n"id","text"\n1,"a \\"b\\" c"\n```\n'),
        lines("tsv", 'id\ttext\n1\t"Hi\n2\tthere"\n3\t"a""b"\r\n'),
        lines("txt", "One, text, two\nthree | four\n"),
        lines("txt column", json.dumps(objects, indent=1)),
        lines("jsonl column", objects),
        *(lines("csv", table.encode(encoding)) for encoding in ("utf-16", "utf-16-be", "utf-32", "cp1252")),
        lines("csv", gzip.compress(table.encode(), mtime=0)),
    ]
    yield Target(check, seeds)


@contextlib.contextmanager
def round_trips(folder):
    """An input is texts, between bars. Each format must give back what a standard writer wrote."""

    def check_file(name, content, expected):
        (folder / name).write_bytes(content.encode())
        files = FileOptions([folder / name], encoding="utf-8")
        with _quietly(), open_corpus(files, folder / "out") as corpus:
            found = [row.text for row in corpus.rows()]
            assert found == expected, (content, found)

    def check(data):
        texts = data.decode(errors="ignore").split("|")
        objects = [{"id": number, "text": text} for number, text in enumerate(texts)]
        check_file("a.jsonl", "\n".join(json.dumps(each, ensure_ascii=False) for each in objects), texts)
        check_file("a.json", json.dumps(objects, ensure_ascii=False, indent=1), texts)
        # A table's texts are tidied, and lose byte-order marks and carriage returns.
        texts = [text.replace("\r", "").replace("\ufeff", "") for text in texts]
        for name, separator, quoting in (
            ("a.csv", ",", csv.QUOTE_MINIMAL),
            ("a.csv", ";", csv.QUOTE_MINIMAL),
            ("a.tsv", "\t", csv.QUOTE_ALL),
        ):
            content = io.StringIO()
            writer = csv.writer(content, delimiter=separator, quoting=quoting)
            writer.writerows([("id", "text"), *enumerate(texts)])
            check_file(name, content.getvalue(), list(map(tidy, texts)))

    yield Target(check, [b"a|b", 'A, "b"|c;d\te\nf| é\\"|\\|id,text\n1,a|```\n|{"a": 1},|// x'.encode()])


@contextlib.contextmanager
def replies(folder):
    """An input is a status, and a server's reply. As texts that the server streams, it must arrive whole."""
    reply = None
    transport = httpx.MockTransport(lambda _: reply)

    def stream(status, content):
        nonlocal reply
        reply = httpx.Response(status, content=(content[i : i + 7] for i in range(0, len(content), 7)))
        return list(server.stream({}, lambda: None))

    def check(data):
        status, _, content = data.partition(b"\n")
        try:
            pieces = stream(int(status) if status in (b"400", b"404", b"503") else 200, content)
        except ServeError:
            pieces = []
        assert all(isinstance(piece, str) for piece in pieces)
        texts = content.decode(errors="replace").split("|")
        events = b"".join(event({"choices": [{"text": text}]}) for text in texts)
        assert stream(200, events + b"data: [DONE]\n\n") == texts

    error = {"error": {"message": "No.", "code": "invalid_request", "param": "n"}}
    choices = [{"text": "a\u2028|é"}, {"delta": {"content": "b"}}]
    seeds = [lines(200, event({"choices": choices}), ": a comment", "data: [DONE]"), lines(200, event(error))]
    with (
        ServerBackend("127.0.0.1", None) as server,
        patch.object(server, "_http", httpx.Client(base_url=server.url, transport=transport)),
    ):
        yield Target(check, seeds + [lines(status, error) for status in (400, 404, 503)])


@contextlib.contextmanager
def journals(folder):
    """An input is a kind of record, and its content. What `--resume` keeps must be whole rows."""
    run, path, shards = Run([["in.csv", "0" * 32]], {"n": 2}), folder / "out.jsonl", folder / "shards"
    journal = partial_folder(path) / "journal"

    def output():
        writer = TextWriter(Columns(["text"], {"error": "error"}), ".jsonl", "")
        return contextlib.closing(ResumableFile(writer, path, run, lambda: "model"))

    def check(data):
        kind, _, content = data.partition(b"\n")
        shutil.rmtree(journal.parent, ignore_errors=True)
        path.write_bytes(written)
        os.utime(path, ns=(finished_at, finished_at))
        if kind == b"shards":
            (shards / SHARD_JOURNAL).write_bytes(content)
            with _quietly(), contextlib.closing(OutputFolder(shards, ".jsonl", run)) as resumed:
                resumed.begin(resume=True, overwrite=False)
                assert type(resumed.finish().rows) is int
            return
        record = receipt_path(path) if kind == b"receipt" else journal
        record.parent.mkdir(exist_ok=True)
        record.write_bytes(content)
        with _quietly(), output() as resumed:
            resumed.begin(resume=True, overwrite=False)
            assert type(resumed.tally.rows) is int
            assert resumed.tally.rows >= 0
            assert written.startswith(path.read_bytes())

    with patch.dict(os.environ, XDG_CACHE_HOME=str(folder)):
        with output() as first:
            for fields in ({}, {"error": "No."}, {}):
                first.write([(InputRow(1, {"text": "a"}), fields)])
            seeds = [lines("journal", journal.read_bytes())]
            first.finish()
        written, finished_at = path.read_bytes(), path.stat().st_mtime_ns
        shards.mkdir()
        (shards / f"part-{0:012d}.jsonl").write_bytes(written)
        seeds.append(lines("receipt", receipt_path(path).read_bytes()))
        seeds.append(lines("shards", run.record("model"), [0, len(written), 3, 1, "line 1: No."], ""))
        yield Target(check, seeds)

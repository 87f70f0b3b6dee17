"""The worst body of each shape for each route, under the default limits."""

import itertools
import json
import random
import string
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

BODY_BYTES = (8 << 20) - 1024  # which leaves room for the rest of a body
FILE_BYTES = 199 * 10**6
BOUNDARY = b"boundary"
SECOND_MODEL = "second"
HOLE = "@"  # in a template, it stands for the large value
SENTENCE = "The committee met on Tuesday, and agreed that the river should be measured again in spring. "


class Case(NamedTuple):
    path: str
    shape: str
    body: Callable[[], bytes]
    method: str = "POST"
    is_batch: bool = False  # the body is a file, which is uploaded and then run
    then: tuple[bytes, ...] = ()  # more bodies, each sent a moment after the last
    room: int = 0  # if it needs a server with a second model, the number of them that fit in memory

    @property
    def name(self) -> str:
        return f"{self.path.partition('?')[0]} {self.shape}"


def _filled(items: Iterable[str], brackets: str = "[]") -> str:
    """Returns an array or an object with as many of the items, in a cycle, as fit in a body."""
    some = ",".join(itertools.islice(itertools.cycle(items), BODY_BYTES // 8))
    data = ",".join([some] * (BODY_BYTES // len(some) + 1)).encode()[:BODY_BYTES]
    return brackets[0] + data.rpartition(b",")[0].decode() + brackets[1]


def _repeated(item: Any) -> str:
    text = json.dumps(item, separators=(",", ":"))
    return "[" + ",".join([text] * (BODY_BYTES // (len(text) + 1))) + "]"


def _names() -> Iterator[str]:
    return map("".join, itertools.product(string.ascii_letters, repeat=4))


def _text(unit: str, size: int = BODY_BYTES) -> str:
    return unit * (size // len(_json(unit).encode()[1:-1]))


def _drawn(alphabet: str) -> str:
    return _text("".join(random.Random(0).choices(alphabet, k=50_000)))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


VALUES: dict[str, Callable[[], str]] = {
    "empty arrays": lambda: _repeated([]),
    "arrays of one id": lambda: _repeated([300]),
    "deep arrays": lambda: _repeated(json.loads("[" * 25 + "]" * 25)),
    "objects": lambda: _repeated({"a": 0}),
    "keys": lambda: _filled((f'"{name}":0' for name in _names()), "{}"),
    "strings": lambda: _filled(f'"{name}"' for name in _names()),
    "zeros": lambda: _repeated(0),
    "unknown ids": lambda: _filled(map(str, range(10_000, 100_000))),
    "fractions": lambda: _repeated(1.5),
    "huge numbers": lambda: _repeated(10**4000),
    "one huge number": lambda: "9" * BODY_BYTES,
    "escapes": lambda: _json(_text('"\\')),
    "unclosed arrays": lambda: "[" * BODY_BYTES,
    "prose": lambda: _json(_text(SENTENCE)),
    "one letter": lambda: _json(_text("a")),
    "letters": lambda: _json(_drawn(string.ascii_lowercase)),
    "digits": lambda: _json(_drawn(string.digits)),
    "dashes": lambda: _json(_text("-")),
    "spaces": lambda: _json(_text(" ")),
    "Chinese": lambda: _json(_drawn("".join(map(chr, range(0x4E00, 0x6000))))),
    "Cyrillic": lambda: _json(_drawn("".join(map(chr, range(0x430, 0x450))))),
    "Thai": lambda: _json(_drawn("".join(map(chr, range(0xE01, 0xE3A))))),
    "emoji": lambda: _json(_text("🙂")),
    "combining marks": lambda: _json(_text("\u0301")),
    "256 long texts": lambda: _json([_text(f"{i} {SENTENCE}", BODY_BYTES // 257) for i in range(256)]),
    "2,048 texts of digits": lambda: _json([f"{7**4700 + i}"[-4000:] for i in range(2048)]),
    "messages": lambda: _repeated({"role": "user", "content": ""}),
    "text parts": lambda: _repeated({"type": "text", "text": "a"}),
    "null fields": lambda: _filled((f'"{name}":null' for name in _names()), "{}"),
    "keys within the limit": lambda: _json(dict.fromkeys(itertools.islice(_names(), 430_000), 0)),
    "wrong labels": lambda: _json(dict.fromkeys(itertools.islice(_names(), 250_000), 0)),
    "biases": lambda: _json(dict.fromkeys(map(str, range(250_000)), 0)),
    "long tokens": lambda: _repeated(10097),  # 64 dashes
    "2,000,000 ids": lambda: _json([262] * 2_000_000),
    "2,000,000 words": lambda: _json(["a"] * 2_000_000),
}
STRUCTURES = list(VALUES)[: list(VALUES).index("prose")]
UNBROKEN = list(VALUES)[list(VALUES).index("one letter") : list(VALUES).index("256 long texts")]
FEW = ["empty arrays", "strings", "prose", "one letter"]


@cache
def _value(shape: str) -> bytes:
    return VALUES[shape]().encode()


def _body(template: Any, shape: str) -> bytes:
    return _json(template).encode().replace(_json(HOLE).encode(), _value(shape))


def _each(path: str, field: str, template: Any, shapes: Iterable[str]) -> Iterator[Case]:
    for shape in shapes:
        yield Case(path, f"{field}: {shape}", partial(_body, template, shape))


def _said(content: Any, **more: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content, **more}], "max_tokens": 1}


def _line(body: Any, url: str = "/v1/completions") -> dict[str, Any]:
    return {"custom_id": "a", "method": "POST", "url": url, "body": body}


def _form(file: Callable[[], bytes]) -> bytes:
    part = b"--" + BOUNDARY + b'\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
    fields = part % (b"purpose", b"", b"batch"), part % (b"file", b'; filename="a.jsonl"', file())
    return b"".join(fields) + b"--" + BOUNDARY + b"--\r\n"


def _full_bodies() -> Iterator[Case]:
    """Bodies of nearly the largest size. Most are refused."""
    texts, path = ["256 long texts", "2,048 texts of digits"], "/v1/completions"
    yield from _each(path, "prompt", {"prompt": HOLE}, [*STRUCTURES, "prose", *UNBROKEN, texts[0]])
    cut = {"prompt": HOLE, "truncate_prompt_tokens": 100}
    yield from _each(path, "truncated", cut, ["zeros", "prose", "one letter", "Chinese"])
    yield from _each(path, "the body", HOLE, ["empty arrays", "keys", "null fields"])
    for field, shapes in (
        ("unknown", ["objects"]),
        ("stop", ["strings"]),
        ("logit_bias", ["biases"]),
        ("bad_words_ids", ["arrays of one id"]),
        ("suppress_tokens", ["unknown ids"]),
        ("guided_choice", ["strings"]),
        ("guided_json", ["keys", "keys within the limit", "huge numbers"]),
        ("guided_regex", ["one letter"]),
    ):
        yield from _each(path, field, {field: HOLE}, shapes)

    path = "/v1/chat/completions"
    yield from _each(path, "messages", {"messages": HOLE}, ["objects", "strings", "messages"])
    yield from _each(path, "content", _said(HOLE), [*FEW, "text parts"])
    yield from _each(path, "parsed", _said("a", parsed=HOLE), ["empty arrays"])
    yield from _each("/score", "input", {"input": HOLE}, [*FEW, "digits", "Chinese", texts[1]])
    yield from _each("/score", "context", {"input": "a", "context": HOLE}, ["prose"])
    yield from _each("/score", "detailed", {"input": HOLE, "detail": "words"}, ["prose"])
    yield from _each("/score", "words", {"words": HOLE}, ["empty arrays", "strings", "2,000,000 words"])
    cut_words = {"words": HOLE, "truncate": 1, "attach_punctuation": True}
    yield from _each("/score", "truncated words", cut_words, ["2,000,000 words"])
    yield from _each("/embed", "hidden states", {"inputs": HOLE, "layer": -1}, [*FEW, *texts])
    yield from _each("/embed", "inputs", {"inputs": HOLE}, ["prose", "Chinese"])
    yield from _each("/v1/embeddings", "input", {"input": HOLE}, [*FEW, texts[0]])
    yield from _each("/v1/embeddings", "truncated", {"input": HOLE, "truncate": True}, ["prose"])
    yield from _each("/tokenize", "prompt", {"prompt": HOLE}, [*FEW, "digits", "dashes", "Chinese"])
    yield from _each("/tokenize", "text_input", {"text_input": HOLE}, ["prose"])
    yield from _each("/tokenize", "inputs", {"inputs": HOLE}, ["prose"])
    ids = ["empty arrays", "fractions", "zeros", "unknown ids", "long tokens", "2,000,000 ids"]
    yield from _each("/detokenize", "tokens", {"tokens": HOLE}, ids)
    yield from _each("/generate", "inputs", {"inputs": HOLE}, FEW)
    repeats = {"best_of": 16, "do_sample": True, "details": True, "truncate": 1, "max_new_tokens": 1}
    yield from _each("/", "repeated in 16 candidates", {"inputs": HOLE, "parameters": repeats}, ["prose"])
    yield from _each("/", "stop", {"inputs": "a", "parameters": {"stop": HOLE}}, ["strings", "zeros"])
    yield from _each("/generate_stream", "parameters", {"inputs": "a", "parameters": HOLE}, ["keys"])
    yield from _each("/forward", "inputs", {"inputs": HOLE}, [*FEW, "messages", *texts])
    yield from _each("/forward", "prefix", {"inputs": "a", "parameters": {"prefix": HOLE}}, ["one letter"])
    yield from _each("/add_prompt", "text", {"text": HOLE}, FEW)
    yield from _each(
        "/add_prompt", "too many to generate", {"text": HOLE, "max_tokens": 2000}, ["one letter"]
    )
    batch = {"input_file_id": "file-" + "0" * 32, "endpoint": "/score", "metadata": HOLE}
    yield from _each("/v1/batches", "metadata", batch, ["empty arrays", "keys", "wrong labels"])


def _files() -> Iterator[Case]:
    def lines() -> bytes:
        each = (_json(_line({"prompt": "a" * 3800}) | {"custom_id": str(i)}) for i in range(50_000))
        return "\n".join(each).encode()

    for shape, file in (
        ("8 MiB of blank lines", lambda: b"\n" * BODY_BYTES),
        ("8 MiB of false boundaries", lambda: (b"\r\n--" + BOUNDARY + b"-x") * (BODY_BYTES // 14)),
        ("a line of empty arrays", partial(_body, HOLE, "empty arrays")),
        ("a line of keys", partial(_body, HOLE, "keys")),
        ("199 MB of blank lines", lambda: b" \n" * (FILE_BYTES // 2)),
        ("50,000 lines, 195 MB", lines),
    ):
        yield Case("/v1/files", shape, partial(_form, file))
    yield Case("/v1/files", "empty fields", lambda: _form(bytes).partition(b"batch")[0] * 100_000)
    for shape in ("empty arrays", "one letter"):
        file = partial(_body, _line({"prompt": HOLE}), shape)
        yield Case("/v1/batches", f"running a line of {shape}", partial(_form, file), is_batch=True)
    query = "&".join(f"{name}=1" for name in itertools.islice(_names(), 9000))
    yield Case(f"/prompts?{query}", "9,000 query parameters", bytes, "GET")


def _heavy_work() -> Iterator[Case]:
    """Legal requests that ask for the most work, or for the largest reply."""
    ids = [[(i * 1000 + k) % 50_000 for k in range(1000)] for i in range(256)]
    texts = [f"{i} {SENTENCE * 10}" for i in range(2048)]
    long = {"max_tokens": 1000, "ignore_eos": True}
    properties = {f"key{i}": {"type": "string", "maxLength": 50} for i in range(5000)}
    turns = [{"role": ("user", "assistant")[i % 2], "content": SENTENCE * 8} for i in range(9999)]
    path = "/v1/completions"
    bodies: list[tuple[str, str, dict[str, Any]]] = [
        (path, "256 choices", {"n": 256, **long}),
        (path, "256 long prompts", {"prompt": ids}),
        (path, "256 echoes", {"prompt": [[10097] * 1024] * 256, "echo": True, "max_tokens": 0}),
        (
            path,
            "a million logprobs",
            {"prompt": ids[0], "n": 47, "echo": True, "logprobs": 20, "max_tokens": 0},
        ),
        (path, "streamed logprobs", {"n": 47, "logprobs": 20, "stream": True, **long}),
        (path, "4 x 64 beams", {"prompt": list("abcd"), "num_beams": 64, **long, "max_tokens": 500}),
        (
            path,
            "300,000 bad words",
            {"bad_words_ids": [[i % 9000] for i in range(300_000)], "n": 256, **long},
        ),
        (
            path,
            "150,000 bad pairs",
            {"bad_words_ids": [[i % 3, i // 3] for i in range(150_000)], "n": 256, **long},
        ),
        (
            path,
            "32 stops, no repeats",
            {
                "stop": [" " * 255 + str(i % 10) for i in range(32)],
                "no_repeat_ngram_size": 2,
                "n": 256,
                **long,
            },
        ),
        (path, "a large schema", {"guided_json": {"properties": properties}, "n": 256, "max_tokens": 1000}),
        (path, "a costly regex", {"guided_regex": "(.*a.{20}){20}", "n": 256, "max_tokens": 1000}),
        ("/v1/chat/completions", "9,999 messages", {"messages": turns, "max_tokens": 1}),
        ("/score", "a book", {"input": SENTENCE * 50_000}),
        ("/score", "a million alternatives", {"input": [SENTENCE] * 520, "top": 100}),
        ("/score", "300,000 words", {"input": [SENTENCE * 8] * 2048, "detail": "words"}),
        ("/embed", "2,048 hidden states", {"inputs": texts, "layer": -1}),
        ("/embed", "16 million values", {"inputs": [SENTENCE * 5] * 225, "layer": 0, "pooling": "none"}),
        ("/v1/embeddings", "2,048 texts", {"input": texts}),
        ("/generate", "256 candidates", {"inputs": "a", "parameters": {"best_of": 256, "do_sample": True}}),
        ("/forward", "2,048 texts", {"inputs": texts}),
    ]
    for path, shape, body in bodies:
        yield Case(path, shape, partial(str.encode, _json(body)))


def rivals() -> Iterator[Case]:
    """Small bodies that could hold up other clients, alone or together."""
    long = {"prompt": "Once upon a time", "max_tokens": 900, "ignore_eos": True}
    choices, beams = long | {"n": 256}, long | {"num_beams": 40, "max_tokens": 400}
    ambiguous = {"prompt": "a", "guided_grammar": "start: a\na: a a | a a a | /./", "min_tokens": 390}
    ambiguous |= {"max_tokens": 390}
    worse: dict[str, Any] = {
        "prompt": "a",
        "guided_grammar": "start: a\na: a a | a a a | a a a a | a a a a a | /./",
    }
    worse |= {"max_tokens": 4, "n": 48, "logit_bias": {"35496": 100}}  # the longest token
    bans = {"prompt": [13] * 800, "max_tokens": 200, "no_repeat_ngram_size": 400}
    bans |= {"bad_words_ids": [[13] * length + [14] for length in range(1, 769)]}
    prompts = {"prompt": [[i] * 1000 for i in range(200)]}
    second = {"model": SECOND_MODEL}
    groups: list[tuple[str, int, list[dict[str, Any]]]] = [
        ("an ambiguous grammar, 256 choices", 0, [ambiguous | {"n": 256}]),
        ("an ambiguous grammar, 64 beams", 0, [ambiguous | {"num_beams": 64, "max_tokens": 390}]),
        ("a more ambiguous grammar", 0, [worse]),
        ("a more ambiguous grammar, 12 times", 0, [worse] * 12),
        ("768 banned phrases", 0, [choices | bans]),
        ("two searches of 40 beams", 0, [beams, beams | {"prompt": "The sea"}]),
        ("256 choices, twice", 0, [choices, choices | {"prompt": "The sea"}]),
        ("256 choices and 64 beams", 0, [choices, beams | {"num_beams": 64}]),
        ("200 long prompts and 256 choices", 0, [prompts, choices]),
        ("16 choices, five times", 0, [long | {"n": 16}] * 5),
        ("256 choices of another model", 2, [choices | second]),
        ("256 choices of each of two models", 2, [choices, choices | second]),
        ("256 choices, and a model that lacks room", 1, [choices, second]),
    ]
    for shape, room, group in groups:
        first, *then = (_json(body).encode() for body in group)
        yield Case("/v1/completions", shape, partial(bytes, first), then=tuple(then), room=room)


def cases() -> list[Case]:
    return [*_full_bodies(), *_files(), *_heavy_work(), *rivals()]

"""Reading a batch's input file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_serve.api.queue.files import check_file
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.jobs.lines import read_lines, reply_line
from gpt2_serve.settings import load_settings

SETTINGS = load_settings({"max_batch_requests": 3, "max_body_bytes": 300})


def line(custom_id="a", **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": "/score", "body": {"input": "é"}}
    return json.dumps(request | fields, ensure_ascii=False)


@given(
    texts=st.lists(st.text() | st.just("é🙂\u2028\x85\x0c\ufeff"), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    blanks=st.integers(0, 2),
    ending=st.sampled_from(["", "\n", "\r\n\r\n", "\n\x1a"]),
    chunk=st.integers(4, 50),
)
def test_lines_are_the_same_however_they_were_saved(texts, encoding, newline, blanks, ending, chunk):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    data = (newline.join(f" \t{newline}" * blanks + each for each in lines) + ending).encode(encoding)
    chunks = [data[start : start + chunk] for start in range(0, len(data), chunk)]
    expected = [((i + 1) * (blanks + 1), each.encode()) for i, each in enumerate(lines)]
    assert list(read_lines(chunks, 10_000)) == expected


def test_files_that_were_joined_may_each_have_a_byte_order_mark():
    data = b"".join(f"{line(name)}\r\n".encode("utf-8-sig") for name in "ab")
    assert check_file([data], SETTINGS) == (2, "/score")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (line("b")[:-1], "not valid JSON"),
        (line("b") + ",", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        (line("b", body={"input": float("nan")}), "not valid JSON"),
        (line(None), "'custom_id' is required"),
        (line(7), "custom_id should be a valid string"),
        (line("a"), "custom_id 'a' was used on line 1"),
        (line("b", method="GET"), "method should be 'POST'"),
        (line("b", url="/v1/responses"), "url should be '/v1/completions'"),
        (line("b", url="/v1/embeddings"), "the lines before it are for /score"),
        (line("b", body="text"), "body should be a valid dictionary"),
        (line("b", headers={}), "'headers' is not supported"),
        (line("b", body={"input": "é" * 150}), "longer than the limit of 300 bytes"),
        (line("b", body={"input": "e" * 900}), "longer than the limit of 300 bytes"),
        (line("b").encode("cp1252"), "Save the file as UTF-8"),
        (line("b", body={}).encode("utf-16-le"), "NUL character"),
    ],
)
def test_a_malformed_line_is_named(bad, words):
    data = f"{line()}\n\n".encode() + (bad if isinstance(bad, bytes) else bad.encode()) + b"\nnot reached"
    with pytest.raises(InvalidRequest, match=r"^Line 3\b") as refusal:
        check_file([data], SETTINGS)
    assert words in refusal.value.message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "holds no requests"),
        (b"\xef\xbb\xbf\r\n", "holds no requests"),
        (b"\x1f\x8b\x08\x00\xff", "Line 1 is not text"),
        (f"{line()}\n{line('b')}".encode("utf-16")[:-1], "Line 2 is not text"),
        ("\n".join(map(line, "abcd")).encode(), "Line 4: .* the limit of 3"),
    ],
)
def test_a_file_that_is_empty_binary_cut_or_too_long_is_refused(data, words):
    with pytest.raises(InvalidRequest, match=words):
        check_file([data], SETTINGS)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("number", [2, 1000])
def test_bytes_that_are_not_text_are_named_by_their_line(newline, encoding, number):
    lines = [line()] * (number - 1) + ['"\ud800"', line()]
    with pytest.raises(InvalidRequest, match=f"^Line {number} is not text"):
        list(read_lines([newline.join(lines).encode(encoding, "surrogatepass")], 300))


@given(st.text() | st.just("\n\r\x85\u2028\u2029\x0c\x00"))
def test_an_output_line_stays_one_line(text):
    (written,) = reply_line(line(text).encode(), 200, {"text": text}).decode().splitlines()
    assert json.loads(written)["custom_id"] == json.loads(written)["response"]["body"]["text"] == text

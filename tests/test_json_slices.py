"""JSON that is parsed in slices has the value of the whole, and is refused exactly when that is."""

import json
import math
from unittest.mock import patch

import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2_serve.core import json_slices

TEXTS = st.text('a,:[]{}"\\é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=15,
)


def sliced(data, size=16, max_depth=32, max_values=math.inf):
    with patch.multiple(json_slices, FEW_VALUES=-1, SLICE_BYTES=size):
        return json_slices.parse(data, max_depth, max_values, lambda _, members: members)


def outcome(parse, data):
    try:
        return repr(parse(data))
    except ValueError:
        return None


@settings(max_examples=150)
@given(VALUES, st.sampled_from([None, 0, 3]), st.integers(1, 24), st.data())
def test_slices_agree_with_the_whole_even_once_it_is_damaged(value, indent, size, draw):
    data = json.dumps(value, indent=indent, ensure_ascii=False).encode()
    assert repr(sliced(data, size)) == repr(value)
    at, put = draw.draw(st.integers(0, len(data))), draw.draw(st.sampled_from([*',:[]{}"\\ 1', ""]))
    for damaged in (data[:at] + put.encode() + data[at + cut :] for cut in (0, 1)):
        assert outcome(lambda data: sliced(data, size), damaged) == outcome(pydantic_core.from_json, damaged)


@pytest.mark.parametrize("size", [1, 2, 5, 99])
@pytest.mark.parametrize(
    "data", [b"[1,]", b"[,1]", b"[1, ,2]", b'{"a":1,}', b"[1]]", b"[1],[2]", b"[NaN]", b""]
)
def test_what_is_not_json_is_refused(data, size):
    with pytest.raises(ValueError, match="byte"):
        sliced(data, size)


@pytest.mark.parametrize("item", ["[]", "{}", '"a"', "1.5", "1e99", "true", '{"a":0}'])
def test_each_kind_of_value_is_counted_but_integers_and_nulls(item):
    def body(item):
        return ('{"list":[' + ",".join([item] * 200) + "]}").encode()

    with pytest.raises(json_slices.TooManyValues) as refusal:
        sliced(body(item), max_values=199)
    assert refusal.value.path == ("list",)
    assert sliced(body("300,null"), max_values=0) == {"list": [300, None] * 200}


def test_brackets_in_strings_are_no_depth():
    assert sliced(b'[["[[\\"[", "\\\\"], 1]', 4, max_depth=2) == [['[["[', "\\"], 1]
    with pytest.raises(json_slices.TooDeep):
        sliced(b'[["\\\\", []], 1]', 4, max_depth=2)

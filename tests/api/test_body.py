"""JSON is refused for its depth and its number of containers before it is parsed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_serve.api.body import parse_object
from gpt2_serve.errors import LimitExceeded
from gpt2_serve.settings import load_settings

TEXTS = st.text('a,:[]{}"\\é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=15,
)
SETTINGS = load_settings({"max_body_bytes": 63})


def parse(value, max_depth, max_containers):
    settings = SETTINGS.model_copy(update={"max_listed_tokens": max_containers})
    return parse_object(json.dumps(value).encode(), settings, max_depth)


def depth_and_count(value):
    if not isinstance(value, dict | list):
        return 0, int(isinstance(value, str))
    inner = [
        depth_and_count(each) for each in ([*value, *value.values()] if isinstance(value, dict) else value)
    ]
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


@given(st.dictionaries(TEXTS, VALUES))
def test_the_limits_are_exact_whatever_the_strings_hold(value):
    depth, count = depth_and_count(value)
    assert parse(value, depth, count) == value
    with pytest.raises(LimitExceeded, match="nested deeper"):
        parse(value, depth - 1, count)
    with pytest.raises(LimitExceeded, match=f"has {count} arrays, objects and strings"):
        parse(value, depth, count - 1)


def test_a_depth_beyond_sixteen_bits_is_refused():
    with pytest.raises(LimitExceeded, match="nested deeper"):
        parse_object(b"[" * 65_536 + b"]" * 65_536, load_settings({}), 32)

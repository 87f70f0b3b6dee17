"""How words are joined into a text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_serve.core.joining import Joiner


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("She fed the cat .", "She fed the cat."),
        ("Well , ( see [ 1 ] ) ... 5 % ?!", "Well, (see [1])... 5%?!"),
        ('He said , " Go . " Then " stay "', 'He said, "Go." Then "stay"'),
        ('"Go on , " he said', '"Go on," he said'),
        ('he left . "', 'he left."'),
        ('(" Go ." )', '("Go.")'),
        ("a ' b ' and the dogs ' bowls", "a 'b' and the dogs' bowls"),
        ("“ Hi ” , ‘ you ’ « x »", "“Hi”, ‘you’ «x»"),
        ("„ Ja “ , “ yes ”", "„Ja“, “yes”"),
        ("`` Hi '' , ¿ Sí ?", "``Hi'', ¿Sí?"),
        ("「 今天 」 ， 很好 。", "「今天」， 很好。"),
        (". a - b & c 's .5 () $ 1 (", ". a - b & c 's .5 () $ 1 ("),
        ("a  .  b", "a.  b"),
    ],
)
def test_punctuation_attaches_as_it_is_written(words, text):
    assert Joiner(" ", attach_punctuation=True).join(words.split(" ")) == text


@given(st.lists(st.text("a .\"'(„“", max_size=2)), st.sampled_from([" ", "", "--"]), st.booleans())
def test_the_spans_find_each_word_in_the_text(words, separator, attach):
    joiner = Joiner(separator, attach)
    text = joiner.join(words)
    assert [text[start:end] for start, end in joiner.spans(words)] == words
    assert attach or text == separator.join(words)

"""Which words make a text, and in what order. The stand-in's score of a word is minus its place."""

import pytest

from tests.cli.running import csv_rows, failure
from tests.cli.stand_in import answer


@pytest.fixture
def score(cli, save):
    def score(table, *options):
        return cli("score", "-f", save("a.csv", table.replace(" ", "\n")), "--group-by", "item", *options)

    return score


def places(result):
    return [row["error"] or -float(row["logprob"]) for row in csv_rows(result.stdout)]


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("word,zone,item a,3,1 b,2,1 c,1,1", "zone"),
        ("word,k,item a,3,1 b,1,1 c,2,1", "k"),
        ("word,WordNum,item a,10,1 b,2,1", "WordNum"),  # sorted as text
        ("word,zone,item a,1,1 b,2,1 a,1,1 b,2,1", "zone"),  # two readers
        ("word,zone,item a,1,1 b,2,1 c,2,2 d,NA,2 e,1,2", "zone"),
        ("word,zone,item dog,3,1 old,2,1 .,3,1 The,1,1", "zone"),
        ("word,zone,item a,1,1 b,2,1 .,2,1 c,1,1 d,2,1", None),  # two sentences
        ("word,zone,item a,1,1 b,2,1 c,1,2 d,2,2", None),
        ("word,rt,length,item The,310,3,1 old,290,3,1 cats,305,4,1 go,280,2,1", None),
        ("word,word_number_in_sentence,item b,2,1 a,1,1", "word_number_in_sentence"),
        ("word,length,item The,3,1 ox,2,1 runs,4,1", None),
        ("word,token_id,item The,464,1 cat,3797,1 sat,3332,1", None),
        ("word,pos,rating,item a,DT,2,1 b,NN,1,1", None),
    ],
)
def test_a_position_that_is_out_of_order_stops_the_run(score, table, column):
    if column:
        assert f"Give --order-by {column} to follow it, or give --allow-gaps" in failure(score(table))
    result = score(table, *["--allow-gaps"] * bool(column))
    assert (result.exit_code, result.stderr, places(result)[:2]) == (0, "", [1, 2])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("word,zone,item a,10,1 b,9,1 c,8,1 d,11,2", [3, 2, 1, 1]),
        ("word,zone,item a,2,x a,1,y b,1,x c,2,y c,3,x", [2, 1, 1, 2, 3]),
        ("word,zone,item a,2,1 b,1,1.0 c,3,2 d,4,2", [2, 1, 1, 2]),
    ],
)
def test_words_follow_their_positions_and_rows_keep_their_order(score, table, expected):
    result = score(table, "--order-by", "Zone")
    assert (places(result), result.stderr) == (expected, "")


@pytest.mark.parametrize("other", ["", " z,1,2,1"])
def test_each_readers_row_gets_the_score_of_one_reading(score, other):
    result = score(f"word,zone,item,reader b,2,1,1 a,1,1,1{other} a,1,1,2 b,2,1,2", "--order-by", "zone")
    assert places(result) == [2, 1, *[1] * bool(other), 1, 2]
    assert "The word is read once" in result.stderr


def test_positions_in_doubt_are_named(score):
    table = "word,sentence,zone,item c,2,1,1 b,1,2,1 a,1,1,1"
    assert "zone 1 is 'c' on line 2, and 'a' on line 4" in failure(score(table, "--order-by", "zone"))
    assert places(score(table, "--order-by", "sentence", "--order-by", "zone")) == [3, 2, 1]
    result = score("word,zone,item a,1,1 c,x,1 d,4,1 e,1,2", "--order-by", "zone")
    lacks = "The text lacks the word on line 3, which failed."
    assert places(result) == [lacks, "'zone' should be a number, not 'x'.", lacks, 1]
    assert "No row can be put in order" in failure(score("word,zone,item a,x,1", "--order-by", "zone"))
    assert "perhaps 'zone'" in failure(score("word,zone,item a,2,x a,1,y b,1,x"))


@pytest.mark.parametrize(
    ("table", "order", "missing"),
    [
        ("word,zone,item a,1,1 b,2,1 c,4,1", "", "item '1' has no zone 3"),
        ("word,zone,item a,1,1 b,2,1 c,4,1", "zone", "item '1' has no zone 3"),
        ("word,zone,item a,1,1 b,2,1 c,1,2 d,3,2", "zone", "item '2' has no zone 2"),
        ("word,zone,item a,10,1 b,20,1 c,40,1", "zone", "item '1' has no zone 30"),
        ("word,zone,item a,1,1 b,2,1 c,3,1 d,3,2 e,4,2", "zone", "item '2' has no zone 2"),
        ("word,zone,item a,2,1 b,3,1 c,2,2 d,3,2", "", "item '1' has no zone 1"),
        ("word,zone,item a,10,1 b,20,1 c,30,1 d,30,2 e,40,2", "zone", "item '2' has no zone 20"),
        ("word,zone,item a,4,1 b,5,1 c,4,2 d,5,2", "zone", "item '1' has no zone 3"),
        ("word,s,zone,item a,1,1,1 b,1,2,1 c,1,5,1", "s zone", "item '1', s 1 has no zone 3"),
        ("word,s,zone,item a,1,1,1 b,2,1,1 c,4,1,1", "s zone", "item '1' has no s 3"),
        ("word,zone,item a,1,1 b,2,1 c,1,NA d,2,2 e,3,2", "zone", "item '2' has no zone 1"),
        ("word,s,zone,item a,1,1,1 b,2,2,1 c,1,1,2 d,1,1,3", "s zone", None),  # they run on within a text
        ("word,zone,item a,1,１ b,2,1", "zone", None),
        ("word,zone,item a,0,1 b,1,1 c,2,2 d,3,2", "zone", None),  # they run on
        ("word,zone,item The,0,1 old,4,1 lady,8,1 is,13,1", "zone", None),  # offsets
        ("word,zone,item a,0.25,1 b,0.6,1 c,2.6,1", "zone", None),  # times
    ],
)
def test_a_missing_word_stops_the_run(score, table, order, missing):
    options = [f"--order-by={column}" for column in order.split()]
    if missing:
        assert missing in failure(score(table, *options))
    result = score(table, *options, *["--allow-gaps"] * bool(missing))
    assert (result.exit_code, result.stderr, places(result)[:2]) == (0, "", [1, 2])


def test_a_word_of_no_known_text_fails_the_text_that_it_may_begin(score):
    result = score("word,item,rt a,1,3 ,,9 b,1,3 c,,3 d,2,3 e,3,3")
    assert places(result)[::2] == [1, 2, "The text lacks the word on line 5, which failed."]
    assert places(result)[-1] == 1
    ordered = "--order-by", "zone"
    assert places(score("word,zone,item a,1,1 b,2,1 c,3,", *ordered))[:2] == [1, 2]
    for table in ("word,zone,item a,1,1 b,2,1 c,3, d,4,1", "word,zone,item a,0.5,1 b,0.7,1 c,0.6,"):
        assert "line 4 may be a word of any text" in failure(score(table, *ordered))


@pytest.mark.parametrize("other", ["", " z,1,2"])
def test_another_readers_row_stands_in_for_a_word_that_failed(score, other):
    result = score(f"word,zone,item ,1,1 b,2,1{other} a,1,1 b,2,1", "--order-by", "zone")
    assert places(result) == ["The row has nothing in 'word'.", 2, *[1] * bool(other), 1, 2]


def test_an_empty_context_is_noted(cli, save):
    result = cli("score", "-f", save("a.csv", "before,word\nI like,tea\n,Tea"), "--context-column", "before")
    assert "Line 3 has nothing in 'before'" in result.stderr


def test_a_group_in_two_files_is_ambiguous(score, save):
    table, second = "item,zone,word 1,2,b", ("-f", save("b.csv", "item,zone,word\n1,1,a"))
    assert "such as a --file-column" in failure(score(table, *second))
    assert places(score(table, *second, "--file-column", "file", "--group-by", "file")) == [1, 1]
    assert places(score(table, *second, "--order-by", "zone")) == [2, 1]


@pytest.mark.parametrize(
    ("row", "options", "sent"),
    [
        ('"I like", "word": "tea"', (), ("I like", " tea")),
        ('"I like ", "word": "tea"', (), ("I like", " tea")),
        ('"I like", "word": " tea"', (), ("I like", " tea")),
        ('"I like\\n", "word": "tea"', (), ("I like\n", "tea")),
        ('null, "word": "Tea"', (), ("", "Tea")),
        ('"今天", "word": "很好"', ("--separator", ""), ("今天", "很好")),
    ],
)
def test_a_target_follows_its_context_with_one_separator(cli, server, save, row, options, sent):
    bodies = []
    server.answer = lambda path, body: bodies.append(body) or answer(path, body)
    cli("score", "-f", save("a.jsonl", f'{{"before": {row}}}'), "--context-column", "before", *options)
    assert [(*body["context"], *body["input"]) for body in bodies] == [sent]

"""Chinese, Japanese and character-level models, through `LLM`: text, stops, offsets, words and grammars."""

import re
from typing import NamedTuple

import pytest

from gpt2_serve import LLM
from gpt2_serve.core.forward import continue_texts
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.messages import Caller
from gpt2_serve.sampling_params import SamplingParams
from gpt2_serve.text.vocabulary import Vocabulary, load_vocabulary
from tests.models import oracle_greedy, oracle_logits, oracle_states, relative_error, tiny_model
from tests.text import kinds


class Served(NamedTuple):
    llm: LLM
    oracle: object
    vocabulary: Vocabulary

    def ids(self, pieces):
        return [self.vocabulary.tokenizer.token_to_id(piece) for piece in pieces.split()]

    def only(self, pieces):
        """Returns options that generate these pieces in this order, each once."""
        bias = {str(token): 100 - 15 * i for i, token in enumerate(self.ids(pieces))}
        return {"logit_bias": bias, "no_repeat_ngram_size": 1, "max_tokens": len(bias), "temperature": 0}


def serve(tmp_path_factory, save_kind):
    save_kind(folder := tmp_path_factory.mktemp("model"))
    size = load_vocabulary(str(folder)).size
    padding = 0 if save_kind is kinds.save_characters else 3
    oracle = tiny_model(vocab_size=size + padding, bos_token_id=50256, eos_token_id=50256)
    oracle.save_pretrained(folder)
    with LLM(folder, device="cpu", precision="float32", threads=1) as llm:
        yield Served(llm, oracle, load_vocabulary(str(folder)))


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    yield from serve(tmp_path_factory, kinds.save_chinese)


@pytest.fixture(scope="module")
def japanese(tmp_path_factory):
    yield from serve(tmp_path_factory, kinds.save_japanese)


@pytest.fixture(scope="module")
def characters(tmp_path_factory):
    yield from serve(tmp_path_factory, kinds.save_characters)


@pytest.mark.parametrize(
    ("kind", "prompt"), [("chinese", "你好play我们"), ("japanese", "猫は a war"), ("characters", " a\n猫")]
)
def test_streams_echoes_and_offsets_agree_with_the_decoded_ids(request, kind, prompt):
    llm, oracle, vocabulary = request.getfixturevalue(kind)
    greedy = llm.generate(prompt, max_tokens=3, temperature=0, return_token_ids=True)[0]
    assert greedy.token_ids == oracle_greedy(oracle, greedy.prompt_token_ids, 3)
    assert vocabulary.eos_id not in greedy.prompt_token_ids
    for seed in range(5):
        options = {"max_tokens": 30, "seed": seed, "ignore_eos": True, "temperature": 2}
        echoed = llm.generate(prompt, echo=True, logprobs=0, return_token_ids=True, **options)[0]
        opening = len(vocabulary.encoder.opening)
        ids = echoed.prompt_token_ids[opening:] + echoed.token_ids
        assert echoed.text == vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
        assert echoed.text == prompt + "".join(llm.stream(prompt, **options))
        assert echoed.text == llm.generate(prompt, echo=True, **options)[0].text
        offsets = echoed.logprobs.text_offset[opening:]
        for name, start, end in zip(
            echoed.logprobs.tokens[opening:], offsets, [*offsets[1:], None], strict=True
        ):
            assert name.startswith("bytes:") or echoed.text[start:end] in (name, name.removeprefix(" "))


@pytest.mark.parametrize(
    ("pieces", "stop", "text"),
    [
        ("你 好 2008 play ##ing", [], "你好2008 playing"),
        ("世 你 好 界", ["你好"], "世"),
        ("世 好 2008 界", ["好2008"], "世"),
        ("2008 play ##ing 界", ["Playing"], "2008 "),
        ("世 [SEP] 界", [], "世"),
        ("世 . 界", [".\n", "🙂"], "世.界"),
    ],
)
def test_chinese_has_no_spaces_and_stops_where_it_should(chinese, pieces, stop, text):
    options = chinese.only(pieces) | {"stop": stop}
    assert chinese.llm.generate("我们", **options)[0].text == text
    assert "".join(chinese.llm.stream("我们", **options)) == text


@pytest.mark.parametrize(
    ("kind", "piece", "stop", "text"),
    [
        ("japanese", "▁the", "th", " the"),
        ("chinese", "play", "Pl", " play"),
        ("chinese", "##ing", "in", "ing"),
    ],
)
def test_forward_keeps_the_first_space_and_the_whole_token_of_a_stop(request, kind, piece, stop, text):
    served = request.getfixturevalue(kind)
    allowed, runtime = tuple(served.ids(piece)), served.llm._runtime
    params = SamplingParams(allowed_token_ids=allowed, stop=(stop,), include_stop_str_in_output=True)
    flows = runtime.flows()
    assert runtime.run(lambda: continue_texts(["a"], params, flows, Caller())) == [text]


def test_a_beam_ends_at_a_stop_that_spans_a_dropped_space(chinese):
    options = {"allowed_token_ids": chinese.ids("好 2008"), "stop": "好2008", "max_tokens": 3}
    found = chinese.llm.generate("我", num_beams=8, n=7, **options)  # every text that can be made
    expected = ["", "好", "2008", "好好好", "2008好好", "2008 2008好", "2008 2008 2008"]
    assert sorted(choice.text for choice in found) == sorted(expected)


def test_an_empty_prompt_starts_from_the_start_token_with_no_space(chinese, japanese):
    for served, start, word in ((chinese, "[CLS]", "play"), (japanese, "<s>", "▁the")):
        choice = served.llm.generate("", return_token_ids=True, **served.only(word))[0]
        assert (choice.prompt_token_ids, choice.text) == (served.ids(start), word.strip("▁"))


def test_a_chat_ends_at_the_next_speaker_as_the_tokenizer_writes_that(chinese):
    options = {"logit_bias": {str(i): 100 - 20 * n for n, i in enumerate(chinese.ids("好 user :"))}}
    options |= {"frequency_penalty": 2, "max_tokens": 100, "temperature": 0, "no_repeat_ngram_size": 2}
    reply = chinese.llm.chat([{"role": "user", "content": "你"}], **options)[0]
    assert (reply.finish_reason, reply.text[0], "user :" in reply.text) == ("stop", "好", False)


@pytest.mark.parametrize(
    ("kind", "pattern"), [("chinese", "好 play你[0-9]{2}"), ("japanese", " the猫[0-9]{2}")]
)
def test_a_grammar_matches_the_text_as_it_is_written(request, kind, pattern):
    choices = request.getfixturevalue(kind).llm.generate("", guided_regex=pattern, n=4, seed=0, max_tokens=20)
    assert all(re.fullmatch(pattern, choice.text) for choice in choices)


def test_chinese_words_are_scored_from_cls_and_corrected_by_what_has_no_hashes(chinese):
    ids = chinese.ids("[CLS] 我 们 play ##ing cafe [UNK]")
    logprobs = oracle_logits(chinese.oracle, ids).log_softmax(-1)[:, : len(kinds.WORDPIECES)]
    own = logprobs[range(6), ids[1:]]
    starts = logprobs[:, [not piece.startswith("##") for piece in kinds.WORDPIECES]].logsumexp(-1)
    words = ["我们", "Playing", "Cafe\u0301", "\u200b", "🙂🙂"]
    (score,) = chinese.llm.score(words=words, bow_correction=True)
    assert [token.text for token in score.tokens] == ["我", "们", "Play", "ing", "Cafe\u0301", "🙂🙂"]
    assert [word.num_tokens for word in score.words] == [2, 2, 1, 0, 1]
    expected = [own[:2].sum() + starts[2], own[2:4].sum() + starts[4] - starts[2]]
    assert [word.logprob for word in score.words[:2]] == pytest.approx(list(map(float, expected)), abs=1e-3)


def test_japanese_tokens_cover_the_text_and_a_lone_space_counts_toward_the_next_word(japanese):
    text = "猫は ﬁ🙂 ｶﾞラス War"
    (score,) = japanese.llm.score(text, detail="words")
    assert (score.tokens[0].id, score.tokens[0].text) == (*japanese.ids("▁"), "")
    assert "".join({token.start: token.text for token in score.tokens}.values()) == text
    assert [(word.text, word.num_tokens) for word in score.words] == [
        (word, japanese.vocabulary.encode(word, 99).count) for word in text.split()
    ]


def test_a_character_level_model_says_what_to_send(characters):
    llm = characters.llm
    with pytest.raises(InvalidRequest, match=r"prompt\[1\]: .* no token for '🙂' \(U\+1F642\)"):
        llm.generate(["a", "a🙂"])
    with pytest.raises(InvalidRequest, match="no token for '🙂'"):
        llm.chat([{"role": "user", "content": "🙂"}])
    with pytest.raises(InvalidRequest, match="Send some text"):
        llm.generate("")
    with pytest.raises(InvalidRequest, match=r"bos must be false.*--no-bos"):
        llm.score("a war")
    (score,) = llm.score("a war", bos=False, detail="words")
    assert [(word.text, word.num_tokens) for word in score.words] == [("a", 1), ("war", 4)]


def test_sentencepiece_puts_no_space_between_a_context_and_its_text(japanese):
    text = "東京は日本の首都です。"
    alone, continued = japanese.llm.score([text, text], context=["", text], detail="tokens")
    piece = japanese.vocabulary.tokenizer.id_to_token
    assert piece(alone.tokens[0].id).startswith("▁")
    assert "".join(piece(token.id) for token in continued.tokens) == text


@pytest.mark.parametrize(("direction", "kept"), [("right", "我" + " 们" * 147), ("left", "们 " * 147 + "好")])
def test_hidden_states_keep_the_tokens_that_transformers_puts_round_a_text(chinese, direction, kept):
    options = {"layer": -1, "pooling": "none", "truncate": True, "truncation_direction": direction}
    (found,) = chinese.llm.embed("我" + "们" * 200 + "好", **options)
    assert relative_error(found, oracle_states(chinese.oracle, chinese.ids(f"[CLS] {kept} [SEP]"))[-1]) < 1e-4

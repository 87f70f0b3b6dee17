"""The playground's model picker and its comparison, in a real browser against several tiny models."""

import contextlib
import json
import math
import re

import pytest
from playwright.sync_api import expect
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gpt2_serve.settings import load_settings
from tests.browser import PHONE, answer, needs_chromium
from tests.dialects.conftest import Server
from tests.loopback import wait_for
from tests.models import tiny_model

pytestmark = needs_chromium

BYTES, PAIRS, BROKEN = "bytes", "team/pairs", "broken"
END = "<|endoftext|>"
LETTERS = "<b>letters&'" + "s" * 60  # it has no start token, and a context of 32


def save_model(folder, tokenizer, context, end=None):
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=end, eos_token=end)
    wrapped.save_pretrained(folder)
    ids = {"bos_token_id": wrapped.bos_token_id, "eos_token_id": wrapped.eos_token_id}
    tiny_model(vocab_size=len(wrapped), n_positions=context, **ids).save_pretrained(folder)
    return str(folder)


def tokenizer_of(alphabet, merges=(), unknown=None):
    tokens = [*alphabet, *map("".join, merges)]
    return Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, list(merges), unk_token=unknown)
    )


def of_bytes(*merges):
    tokenizer = tokenizer_of(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("several")


@pytest.fixture(scope="module")
def origin(folder):
    of_letters = tokenizer_of(
        "abcdefghijklmnopqrstuvwxyz .🙂我爱北京?", [("北", "京"), ("o", " "), ("o ", "b")], "?"
    )
    of_letters.decoder = decoders.Fuse()
    (folder / BROKEN).mkdir()
    args = {
        "model": save_model(folder / "bytes", of_bytes(("a", "t"), ("Ġ", "s")), 128, END),
        "served_model_name": [BYTES, "alias"],
        "models": {
            LETTERS: save_model(folder / "letters", of_letters, 32),
            PAIRS: save_model(folder / "pairs", of_bytes(("Ġ", "Ġ"), ("ĠĠ", "ĠĠ")), 128, END),
            BROKEN: str(folder / BROKEN),
        },
        "model_dir": str(folder / "more"),
        "device": "cpu",
        "precision": "float32",
        "threads": 1,
        "database_url": f"sqlite:///{folder}/queue.db",
    }
    with contextlib.ExitStack() as stack:
        yield Server(load_settings(args), stack).url


def picker(ui):
    return ui.page.get_by_label("Model", exact=True)


def compare(ui, text, rival):
    """Returns the two columns."""
    ui.page.get_by_role("tab", name="Score").click()
    ui.field("Compare with").select_option(rival)
    ui.field("Text to score").fill(text)
    ui.button("Score").press("Enter")
    ui.finish()
    return ui.panel.locator(".side").all()


def bodies_to_copy(ui):
    return [json.loads(line) for line in ui.copied().splitlines() if line.startswith("{")]


def score(http, model, text, **fields):
    body = {"model": model, "input": text, "detail": "words"} | fields
    return http.post("/score", json=body).json()["results"][0]


def test_the_picker_sets_the_model_its_context_and_the_command_and_outlasts_a_reload(ui, http):
    expect(picker(ui).locator("option")).to_have_text(
        [BYTES, re.compile(re.escape(LETTERS)), re.compile(PAIRS), re.compile(BROKEN)]
    )
    ui.generate("a cat", 2)
    assert (ui.sent["model"], ui.panel.locator("h2").inner_text()) == (BYTES, f"Text by {BYTES}")

    picker(ui).select_option(LETTERS)
    assert ui.panel.locator("h2").inner_text() == f"Text by {BYTES}"
    ui.press("Continue")
    assert ui.panel.locator("h2").inner_text() == f"Text by {BYTES}, then {LETTERS}"
    ui.parts.first.focus()
    expect(ui.tooltip).to_contain_text(f"Written by {BYTES}")

    ui.page.reload()
    expect(picker(ui).locator(":checked")).to_have_text(LETTERS)
    ui.generate("🙂" * 3 + "a" * 29, 2)
    expect(ui.panel.get_by_role("note")).to_contain_text("holds 32 tokens")
    assert ui.passage.locator(".cut").all_text_contents() == ["🙂🙂"]
    assert ui.generated == answer(http, ui.sent)["text"]
    assert [body["model"] for body in bodies_to_copy(ui)] == [LETTERS]

    ui.score("a cat")
    expect(ui.panel.get_by_role("note")).to_contain_text("no start token")
    assert ui.panel.locator("h2").inner_text() == f"Surprisal by {LETTERS}"


def test_a_search_box_finds_one_of_a_thousand_models_that_come_and_go(ui, http, folder):
    search = ui.page.get_by_label("Find a model")
    expect(search).to_be_hidden()
    (folder / "next").mkdir()
    for i in range(1000):
        (folder / "next" / f"<i>Tune {i}").symlink_to(folder / "pairs")
    (folder / "next").rename(folder / "more")
    try:
        picker(ui).focus()
        expect(search).to_have_attribute("placeholder", "Find among 1,004")
        search.fill("tune 77")
        expect(ui.page.locator("#description")).to_have_text("19 found")
        expect(picker(ui).locator("option")).to_have_count(20)  # with the one that is chosen
        search.fill("777 tune")
        search.press("Enter")
        expect(picker(ui)).to_have_value("<i>Tune 777")
        ui.generate("a cat", 2)
        assert (ui.sent["model"], ui.generated) == ("<i>Tune 777", answer(http, ui.sent)["text"])
        ui.page.set_viewport_size(PHONE)
        assert (ui.small_controls(), ui.overflows()) == ([], False)
    finally:
        (folder / "more").rename(folder / "next")
        wait_for(lambda: len(http.get("/v1/models").json()["data"]) < 10)
    picker(ui).focus()
    expect(ui.page.locator("main > .notice")).to_contain_text("This server has no model “<i>Tune 777”")
    expect(search).to_be_hidden()


def test_two_models_score_the_same_words_on_one_scale(ui, http):
    text = "the 🙂 cat sat on a mat."
    sides = compare(ui, text, LETTERS)
    bodies = bodies_to_copy(ui)
    assert [(body["model"], body.get("bos")) for body in bodies] == [(BYTES, None), (LETTERS, False)]
    results = [http.post("/score", json=body).json()["results"][0] for body in bodies]
    # Without a start token the first token has no score, so it counts for neither.
    bits = [[word["surprisal_bits"] for word in result["words"][1:]] for result in results]
    logprobs = [[token["logprob"] for token in result["tokens"][1:]] for result in results]
    for side, name, counted, own, other in zip(
        sides, (BYTES, LETTERS), logprobs, bits, bits[::-1], strict=True
    ):
        parts = side.locator(".part")
        assert (side.locator("h3").inner_text(), parts.all_text_contents()) == (name, text.split())
        assert side.locator("dd").all_inner_texts() == [
            f"{sum(counted):.1f}",
            f"{-sum(counted) / math.log(2) / 7:.2f}",
            f"{math.exp(-sum(counted) / len(counted)):,.1f}",
            str(len(counted)),
        ]
        heats = [float(heat) for heat in ui.styles(parts, "--heat")[1:]]
        assert heats == pytest.approx([min(value / 20, 1) for value in own], abs=1e-3)
        underlined = [line == "underline" for line in ui.styles(parts, "text-decoration-line")]
        assert underlined == [False, *(a - b >= 2 for a, b in zip(own, other, strict=True))]
    gap = (sum(logprobs[1]) - sum(logprobs[0])) / math.log(2)
    assert ui.panel.locator(".verdict").inner_text() == (
        f"{LETTERS} finds the text likelier, by {gap:.1f} bits. The figures leave out the opening “t”."
    )
    expect(ui.panel.locator(".caveat")).to_be_visible()

    ui.field("Shade by difference").press("Space")
    colours = ui.styles(sides[1].locator(".part"), "background-color")[1:]
    assert [colour.endswith(", 0)") for colour in colours] == [a >= b for a, b in zip(*bits, strict=True)]
    sides[0].locator(".part").first.press("ArrowRight")
    expect(ui.tooltip).to_contain_text(
        f"{LETTERS}: {bits[1][0]:.1f} bits, {bits[0][0] - bits[1][0]:.1f} fewer"
    )
    assert sides[1].locator(".twin").all_text_contents() == ["🙂"]

    ui.page.keyboard.press("Escape")
    before = ui.snapshot()[1:], ui.panel.locator(".comparison").aria_snapshot()
    ui.page.reload()
    expect(ui.field("Compare with")).to_have_value(LETTERS)
    assert (ui.snapshot()[1:], ui.panel.locator(".comparison").aria_snapshot()) == before

    ui.page.set_viewport_size(PHONE)
    assert ui.small_controls() == []
    ui.page.set_viewport_size({"width": 320, "height": 568})
    picker(ui).select_option(LETTERS)
    assert ui.field("Compare with").input_value() == BYTES
    assert not ui.overflows()


@pytest.mark.parametrize(
    ("text", "likelier"), [("a sat" + " " * 8, PAIRS), ("see http://a.example/" + "sat/" * 10, BYTES)]
)
def test_the_verdict_and_the_columns_count_the_whole_text_under_different_tokenizers(
    ui, http, text, likelier
):
    sides = compare(ui, text, PAIRS)
    totals = [score(http, model, text)["logprob"] for model in (BYTES, PAIRS)]
    gap = abs(totals[0] - totals[1]) / math.log(2)
    assert (
        ui.panel.locator(".verdict").inner_text() == f"{likelier} finds the text likelier, by {gap:.1f} bits."
    )
    for side, total in zip(sides, totals, strict=True):
        assert side.locator("dd").all_inner_texts()[:2] == [f"{total:.1f}", f"{-total / math.log(2) / 2:.2f}"]
        assert side.locator(".passage").text_content() == text
    expect(ui.panel.locator(".caveat")).to_be_visible()


def test_a_model_with_no_start_token_needs_a_prompt_and_cannot_score_a_first_token(ui, http):
    picker(ui).select_option(LETTERS)
    ui.generate("", 1)
    assert ui.error.inner_text() == http.post("/v1/completions", json=ui.sent).json()["error"]["message"]
    ui.score("a cat")
    assert ui.figure("Perplexity") == f"{score(http, LETTERS, 'a cat', bos=False)['perplexity']:,.1f}"
    ui.parts.first.focus()
    expect(ui.tooltip).to_contain_text("not scored")

    # The other model has three tokens for each of these characters, and this one has one for both.
    for side in compare(ui, "北京", BYTES):
        assert side.locator("dd").all_inner_texts() == ["–", "–", "–", "0"]
    assert ui.panel.locator(".verdict").inner_text() == "No part of the text was scored by both models."


def test_a_comparison_that_is_stopped_or_fails_leaves_the_earlier_one(ui):
    compare(ui, "a cat", PAIRS)
    comparison = ui.panel.locator(".comparison")
    before = comparison.aria_snapshot()
    ui.field("Text to score").fill("a fat cat")
    with ui.unanswered("**/score"):
        with ui.page.expect_request("**/score"):
            ui.button("Score").press("Enter")
        expect(ui.earlier).to_be_visible()
        ui.press("Stop")
    assert (ui.status.inner_text(), comparison.aria_snapshot()) == ("Stopped", before)

    ui.page.route("**/score", lambda route: route.abort())
    ui.press("Score")
    expect(ui.error).to_have_text(re.compile("^The server could not be reached"))
    expect(ui.earlier).to_be_visible()
    assert comparison.aria_snapshot() == before
    assert [body["input"] for body in bodies_to_copy(ui)] == ["a cat"] * 2


def test_text_without_spaces_is_cut_where_both_tokenizers_cut_it(ui, http):
    text = "我爱北京 to be"
    sides = compare(ui, text, LETTERS)
    for side in sides:
        assert side.locator(".part").all_text_contents() == ["我", "爱", "北京", "to be"]
    tokens = score(http, BYTES, text)["tokens"]
    logprob = sum(token["logprob"] for token in tokens if token["text"] in ("北", "京"))
    sides[0].locator(".part").nth(2).focus()
    expect(ui.tooltip.locator(".heading b")).to_have_text(f"{-logprob / math.log(2):.1f} bits")


def test_the_columns_scroll_together(ui):
    first, second = compare(ui, "a\n" * 30 + "z", LETTERS)
    expect(second.locator(".part").last).not_to_be_in_viewport()
    second.locator(".part").first.press("End")
    expect(first.locator(".twin")).to_be_in_viewport()
    assert first.locator(".twin").inner_text() == "z"


def test_a_model_that_fails_or_lags_leaves_the_others_result(ui):
    def placeholder(side):
        script = "(node) => getComputedStyle(node, '::before').content"
        return json.loads(side.locator(".passage").evaluate(script))

    working, failing = compare(ui, "a cat", BROKEN)
    assert (working.locator(".part").count(), ui.status.inner_text()) == (2, "Scored by one model")
    expect(failing.get_by_role("alert")).to_contain_text("broken could not be loaded")
    expect(ui.field("Compare with").locator(":checked")).to_have_text("broken (failed to load)")

    # A reply that has not come when another model is picked is given up.
    ui.page.route(
        "**/score", lambda route: route.request.post_data_json["model"] == BROKEN or route.fallback()
    )
    ui.field("Text to score").fill("a fat cat")
    ui.button("Score").press("Enter")
    expect(working.locator(".part")).to_have_count(3)
    assert placeholder(failing) == "Loading the model…"
    picker(ui).select_option(LETTERS)
    expect(ui.status).to_have_text("Stopped")
    assert ui.panel.locator("h3").all_inner_texts() == [BYTES, BROKEN]
    ui.page.reload()
    expect(working.locator(".part")).to_have_count(3)
    assert placeholder(failing) == "Stopped before this model answered."


def test_the_address_chooses_the_model_even_if_the_list_needs_a_key(ui):
    def check_key(route):
        if "authorization" in route.request.headers:
            route.fallback()
        else:
            route.fulfill(status=401, json={})

    ui.page.route("**/v1/models", check_key)
    ui.open(f"/playground?model={BROKEN}&compare=gone#score")
    expect(ui.page.locator("header")).to_contain_text(f"{BYTES} on cpu")
    ui.button("Score").press("Enter")
    ui.page.get_by_label("API key", exact=True).fill("key")
    ui.page.keyboard.press("Enter")
    expect(ui.error).to_contain_text("broken could not be loaded")
    assert (picker(ui).input_value(), ui.field("Compare with").input_value()) == (BROKEN, "")


def test_the_address_takes_the_names_that_the_api_does_and_says_when_one_is_not_served(ui):
    notice = ui.page.locator("main > .notice")
    ui.open("/playground?model=<b>nope&compare=gone")
    expect(notice).to_have_text(
        f"This server has no model “<b>nope”, so {BYTES} is chosen instead. "
        "This server has no model “gone”, so nothing is compared."
    )
    picker(ui).select_option(PAIRS)
    expect(notice).to_be_hidden()

    ui.open("/playground?model=pairs&compare=alias#score")
    expect(picker(ui)).to_have_value(PAIRS)
    expect(notice).to_be_hidden()
    ui.page.get_by_role("link", name="API reference").click()
    ui.page.wait_for_url("**/docs")
    ui.page.get_by_role("link", name="Playground", exact=True).click()
    expect(picker(ui)).to_have_value(PAIRS)
    expect(ui.page.locator("#rival")).to_have_value(BYTES)

"""What the inspector's page shows, in each browser that BROWSERS names."""

import itertools

import numpy as np
import pytest

from tests.analysis.pages import LAPTOP, PHONE, Page, model_of_words
from tests.analysis.prompts import DASHES, HOSTILE, MANY_LINES, ODD_TOKENS
from tests.models.families import byte_model
from tinygrad_gpt import Tensor, nn
from tinygrad_gpt.analysis import inspection, inspection_page, trace
from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.generation.sampling import MASS_TOLERANCE
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import ByteTokenizer

pytestmark = pytest.mark.slow


def percents(page, selector):
    return [float(text.strip("≈>%")) for text in page.texts(selector)]


def test_text_stays_text(show, model):
    page = show(inspection_page(model, HOSTILE, title=HOSTILE))
    assert page.text("#tokens") == HOSTILE.replace("\n", "↵").replace("é", r"\xc3\xa9").replace(" ", "·")
    assert page.text("h1") == HOSTILE and page.texts("img") == []


def test_pointing_previews_and_a_click_pins(show):
    model, ids = byte_model("llama"), list(b"abcdefgh")
    page, traced = show(inspection_page(model, "abcdefgh")), trace(model, ids)
    page.click("#tokens-4")
    page.hover("#tokens-2")
    assert page.text("#readout").startswith("Preview: c2") and page.text("#predicted") == "After c2"
    page.hover("#map")
    page.click("#heads [title^='Layer 1, head 2']")
    page.hover("#heads [title^='Layer 0, head 1']")
    assert page.text("#head-name") == "Layer 0, head 1 (preview)"
    page.hover("h1")

    assert page.pinned() == 4 and page.text("#head-name") == "Layer 1, head 2"
    weights = traced.attention["blocks.1.attention"].numpy()[0, 2, 4]
    colours = page.each("#tokens span", "span => span.style.backgroundColor")
    alphas = [float(colour.rstrip(")").split(",")[3]) for colour in colours]
    np.testing.assert_allclose(alphas, 0.6 * np.sqrt(weights), atol=0.01)
    bits = -F.log_softmax(traced.output)[0, 3, ids[4]].item() / np.log(2)
    assert f"e4 (id 101)\nSurprise {bits:.2f} bits" in page.text("#readout")
    assert len(page.texts("#predictions tr")) == 2 and page.text("#predicted") == "After e4"


def test_heads_are_ranked_by_a_weight_and_any_weight_can_be_read(show, model):
    page = show(inspection_page(model, "abcabc"))
    maps = 100 * np.concatenate([x.numpy()[0] for x in trace(model, list(b"abcabc")).attention.values()])
    page.focus("#key")
    page.press("b")
    np.testing.assert_allclose(percents(page, "#heads span"), maps[:, 5, 1], atol=1)
    np.testing.assert_allclose(percents(page, "#strongest .number"), -np.sort(-maps[:, 5, 1]), atol=1)

    page.click("#strongest > :first-child")
    best = maps[maps[:, 5, 1].argmax()]
    np.testing.assert_allclose([percents(page, f"#weights-{key} .number")[0] for key in range(6)], best[5], atol=1)
    labels = ["0 a", "1 b", "2 c", "3 a", "4 b", "5 c"]
    assert [page.texts(f"{axis} span") for axis in ("#rows", "#columns")] == [labels, labels]
    page.click("#map", across=2.5 / 6, down=3.5 / 6)
    assert (page.pinned(), page.value("#key")) == (3, "2")
    assert percents(page, "#weight b") == pytest.approx([best[3, 2]], abs=1)
    page.click("#tokens-1")
    assert page.text("#weight") == "b1 cannot attend to c2, which comes later."
    assert page.text("#strongest") == ""


@pytest.mark.parametrize(("typed", "key"), [("mary", 1), ("the", 3), ("Mark", 2), ("7", 4)])
def test_typing_a_word_in_the_key_menu_finds_it(show, typed, key):
    words = ["When", " Mary", " Mark", " the", " 7", " to", "!"]
    page = show(inspection_page(model_of_words(words), "".join(words)))
    page.focus("#key")
    page.press(*typed)
    assert page.texts("#weight sub") == ["6", str(key)]


def test_choosing_the_key_that_is_shown_pins_it_and_the_first_entry_lets_it_go(show, model):
    page = show(inspection_page(model, "abcdef"))
    assert page.text("#weight").endswith("to e4.")
    page.driver.find_element("css selector", "#key [value='4']").click()
    page.click("#tokens-4")
    assert page.text("#weight").endswith("to e4.")
    page.focus("#key")
    page.press("Home")
    assert page.text("#weight").endswith("to d3.")


class Constant(LanguageModel):
    """Gives "a" one probability after any text, and "b" nearly all the rest."""

    def __init__(self, p):
        self.logits = np.full(256, -50, np.float32)
        self.logits[list(b"ab")] = np.log([p, 1 - p])
        self.tokenizer, self.unused = ByteTokenizer(), nn.Linear(1, 1)

    def forward(self, ids):
        return Tensor(np.tile(self.logits, (*ids.shape, 1)))


@pytest.mark.parametrize(
    ("p", "whole", "tenths"), [(0.3766, "38%", "37.7%"), (0.996, ">99%", "99.6%"), (0.99999, ">99%", ">99.9%")]
)
def test_a_probability_is_rounded_but_never_up_to_certainty(show, p, whole, tenths):
    page = show(inspection_page(Constant(p), "aa"))
    assert f"a {whole}" in page.texts("#predictions div")
    assert f"(p = {tenths})" in page.text("#readout") and f"a{tenths}" in page.texts("#next tr")
    assert "100" not in page.text("#readout") + page.text("main")
    page.fill("#top-k", "1")
    assert page.text("#next .number") == "100%"


@pytest.mark.parametrize(("weight", "text"), [(0.3766, "38%"), (0.9999, ">99%")])
def test_a_weight_is_rounded_but_never_up_to_certainty(show, model, monkeypatch, weight, text):
    traced = trace(model, list(b"ab"))
    for name in traced.attention:
        traced.attention[name] = Tensor([[[[1, 0], [weight, 1 - weight]]]])
    monkeypatch.setattr(inspection, "trace", lambda *_: traced)
    page = show(inspection_page(model, "ab"))
    assert page.texts("#weight b, #weights-0 .number, #strongest-0 .number") == [text] * 3
    assert page.text("#heads-0") == text.rstrip("%")


def test_a_long_prompts_map_is_drawn(show):
    page = show(inspection_page(byte_model(max_seq_len=256), MANY_LINES))
    red, _, blue = page.pixels("#map").T
    assert np.mean(blue - red > 0.01) > 0.3  # the lower triangle is half of it


def test_the_bars_show_in_forced_colours(browser, model, tmp_path):
    with browser(forced_colours=True) as driver:
        page = Page(driver, inspection_page(model, "abcdef"), tmp_path, LAPTOP)
        assert page.run("() => matchMedia('(forced-colors: active)').matches")
        for selector, without_its_bar in [
            ("#tokens", "#tokens span::after { display: none }"),
            ("#tokens", "#tokens span { background: none !important }"),
            ("#surprising", "#surprising div { --share: 0 !important }"),
            ("#strongest", "#strongest div { --share: 0 !important }"),
            ("#weights", "#weights div { --share: 0 !important }"),
            ("#predictions", "#predictions div { background: none !important }"),
            ("#next", ".bar.own { visibility: hidden }"),
            ("#next", ".bar { visibility: hidden }"),
        ]:
            before = page.pixels(selector)
            page.run("rule => document.head.append(make('style', {}, rule))", without_its_bar)
            assert np.abs(page.pixels(selector) - before).max() > 0.05, without_its_bar


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=str)
def test_a_prompt_of_many_lines_stays_in_view_with_its_figure(show, screen):
    model, ids = byte_model(max_seq_len=256), list(MANY_LINES.encode())
    page = show(inspection_page(model, MANY_LINES), screen)
    odds = np.exp(trace(model, ids).output.numpy()[0, :-1])  # in numpy, so that no kernel is compiled
    most = 1 + (odds[np.arange(len(odds)), ids[1:]] / odds.sum(-1)).argmin()
    page.click("#surprising > :first-child")
    assert page.pinned() == most and page.is_in_view(f"#tokens-{most}")
    page.click("#tokens-100")
    page.on("#tokens", "list => list.scrollBy(0, 60)")  # other tokens pass under the pointer
    page.settle()
    assert page.pinned() == 100
    page.click("#tokens-3")
    page.scroll_to("#next")
    assert page.run("() => scrollY") > 0 and page.is_in_view("#tokens-3") and page.is_in_view("#readout")
    assert page.pinned() == 3


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=str)
def test_the_keyboard_alone_reaches_everything(show, screen):
    page = show(inspection_page(byte_model(max_seq_len=256), MANY_LINES), screen)
    assert page.press("Tab", "Home", "Left", "Right", "Down", "Down", "Down", "Up") == "tokens"
    token = 2 * len("line\n") + 1
    assert page.pinned() == token and page.is_in_view(f"#tokens-{token}")
    assert page.on("#tokens", "list => list.getAttribute('aria-activedescendant')") == f"tokens-{token}"
    assert page.press("Tab") == "surprising"
    assert page.press("Tab", "Down", "Down") == "key" and page.text("#weight").endswith("to i1.")
    assert page.press("Tab", "Down", "Right") == "heads" and page.text("#head-name") == "Layer 1, head 1"
    assert page.press("Tab", "End") == "strongest"
    assert page.text("#strongest > :last-child").startswith(page.text("#head-name"))
    assert page.press("Tab", "Right") == "plot" and page.text("#weight").endswith("to n2.")
    assert page.press("Tab", "End") == "weights" and page.is_in_view("#weights > :last-child")
    assert page.value("#key") == page.text("#weights > :last-child sub")
    assert page.press("Tab", "Tab") == "temperature-slider" and page.pinned() == token
    for stop in ("layers", "weights", "plot", "strongest", "heads", "key", "surprising"):
        assert page.press("Shift+Tab") == stop and page.is_in_view(f"#{stop}"), stop


def test_nothing_is_out_of_reach_on_a_phone(show):
    model = model_of_words(ODD_TOKENS, num_layers=24, num_heads=16, embed_dim=32)
    page = show(inspection_page(model, "".join(ODD_TOKENS), title="a/long/path/" * 9), PHONE)
    page.click("#tokens-0")
    page.fill("#top-k", "1.5")
    assert page.pinned() == 0 and DASHES in page.text("#predictions")
    boxes = "html, section, p, h1, h3, td, td div, #tokens, .ranking, .ranking div"
    too_wide = page.each(boxes, "box => box.scrollWidth > box.clientWidth && box.outerHTML")
    assert list(filter(None, too_wide)) == [] and page.run("() => innerWidth") == 390
    page.scroll_to(last := "#predictions tr:last-child div:last-child .number")
    assert page.is_in_view(last)

    page.scroll_to("#heads")
    page.focus("#heads")
    page.press("End")
    assert page.on("#heads", "heads => heads.scrollLeft > 0 && heads.scrollTop > 0")
    assert page.text("#head-name") == "Layer 23, head 15" and page.is_in_view("#heads > :last-child")
    for label, text in [("#heads > :nth-child(17)", "15"), ("#heads > :nth-last-child(17)", "23")]:
        assert page.text(label) == text and page.is_in_view(label)


def test_every_token_is_legible(show):
    page = show(inspection_page(model_of_words(ODD_TOKENS), "".join(ODD_TOKENS)))
    page.click("#tokens-1")
    assert page.texts("#tokens span") == list(ODD_TOKENS.values())
    assert len(set(page.each("#tokens span", "span => getComputedStyle(span).color"))) == 1
    # Digits after Hebrew would otherwise move to its left.
    assert page.box("#readout bdi")["right"] <= page.box("#readout sub")["left"]


def test_one_token_gives_a_whole_page(show, model):
    page = show(inspection_page(model, "a"))
    assert "NaN" not in page.on("body", "body => body.innerText") and page.text("#weight") == "a0 gives 100% to a0."


def test_a_model_without_attention_gives_the_other_panels(show, model):
    model.blocks = nn.ModuleList([])
    page = show(inspection_page(model, "abc"))
    page.focus("#tokens")
    page.press("Left")
    assert page.pinned() == 1 and len(page.texts("#predictions div")) == 5
    assert "attention" not in page.on("body", "body => body.innerText").lower()


def test_the_controls_change_the_distribution(show, model):
    page, logits = show(inspection_page(model, "abc")), model(list(b"abc")).numpy()[0, -1]
    assert page.text("#kept").startswith("256 of 256")
    page.focus("#temperature-slider")
    page.press(*4 * ["Left"])
    page.fill("#top-k", "20")
    page.fill("#top-p", "0.7")
    tokens, probabilities = Sampler(0.8, top_k=20, top_p=0.7).distribution(logits)
    assert page.text("#kept").startswith(f"{len(tokens)} of 256")
    expected = [f"{p:.1%}" for p in sorted(probabilities, reverse=True)] + ["cut"] * 14
    assert page.texts("#next .number") == expected[:14]
    for field, wrong in [("top-p", "0"), ("top-k", "1.5"), ("temperature", "-1")]:
        page.fill(f"#{field}", wrong)
        assert f"{field} must be" in page.text("#kept").lower() and page.texts("#next .number") == [""] * 14


def test_the_fields_take_small_steps_and_any_number_in_range(show, model):
    page = show(inspection_page(model, "abc"))
    for field, typed, stepped in [("#top-p", "0.9", "0.89"), ("#top-p", "0.01", "0.01"), ("#temperature", "1", "0.95")]:
        page.fill(field, typed)
        page.press("Down")
        assert page.value(field) == page.value(f"{field}-slider") == stepped
    page.fill("#temperature", "0.333")
    page.fill("#top-p", "0.0001")
    assert page.text("#kept").startswith("1 of 256")


def test_the_list_matches_the_controls_after_going_back(show, model):
    page = show(inspection_page(model, "abc"))
    default = page.text("#sampling")
    page.fill("#temperature", "0.3")
    colder = page.text("#sampling")
    page.driver.get("about:blank")
    page.driver.back()
    page.resize(LAPTOP)
    assert page.value("#temperature") == "0.3" and page.text("#sampling") == colder != default


def test_the_pages_sampler_follows_ours(show, model):
    rng = np.random.default_rng(0)
    rows = [rng.normal(0, 3, 300), rng.integers(0, 4, 40), np.log([0.1, 0.5, 0.25, 0.15]), np.zeros(4), [200, -200, 0]]
    rules = itertools.product([0, 1e-30, 0.5, 1, 7], [0, 1, 2, 17, 1000], [1e-9, 0.5, 0.75, 0.9, 1])
    cases = [[np.float32(row).tolist(), *rule] for row, rule in itertools.product(rows, list(rules))]
    results = show(inspection_page(model, "a")).run(
        """(cases, massTolerance) => cases.map(([logits, temperature, topK, topP]) => {
            const ranked = ranking(logits);
            return [ranked, distribution(logits, ranked, {temperature, topK, topP}, massTolerance)];
        })""",
        cases,
        MASS_TOLERANCE,
    )
    for (logits, temperature, top_k, top_p), (ranked, kept) in zip(cases, results, strict=True):
        tokens, probabilities = Sampler(temperature, top_k or None, top_p).distribution(np.float32(logits))
        expected = dict(zip(tokens.tolist(), probabilities, strict=True))
        assert dict(zip(ranked, kept, strict=False)) == pytest.approx(expected, abs=1e-9), (temperature, top_k, top_p)

"""Using the inspector's page moves nothing in it, and what is selected can be seen."""

import contextlib
import functools
import os

import pytest

from tests.analysis.pages import LAPTOP, PHONE, Screen, model_of_words
from tests.analysis.prompts import MANY_LINES, ODD_TOKENS
from tests.models.families import byte_model
from tests.models.hub import pretrained
from tinygrad_gpt.analysis import inspection_page

pytestmark = pytest.mark.slow

WORDS = [*ODD_TOKENS, " a", " Mary", " commemorate", "你好", "🙂", "\n", ".", " the"]
STORY = "When Mary and John went to the store, John gave a drink to"
GPT2S_HEADS = {"num_layers": 12, "num_heads": 12, "embed_dim": 24}
PAGES = {
    "short": lambda: inspection_page(model_of_words(WORDS, **GPT2S_HEADS), "".join(WORDS)),
    "long": lambda: inspection_page(model_of_words(WORDS, max_seq_len=256), "".join(WORDS) * 16),
    "gpt2-short": lambda: inspection_page(pretrained("openai-community/gpt2"), STORY),
    "gpt2-long": lambda: inspection_page(pretrained("openai-community/gpt2"), f"{STORY} {''.join(WORDS)}" * 5),
}
WIDTHS = [320, 360, 390, 600, 700, 768, 899, 900, 1024, 1280, 1920]  # with both sides of each change of layout
USES = [("short", PHONE), ("long", Screen(320, 568, "touch")), ("long", LAPTOP)]
if os.environ.get("EVERY_SCREEN"):
    SCREENS = [Screen(320, 568, "touch"), Screen(320, 568), PHONE, Screen(844, 390, "touch"), Screen(900, 500)]
    USES = [(name, screen) for name in PAGES for screen in [*SCREENS, LAPTOP, Screen(1920, 1080)]]

# Where every control and panel is on the screen.
PLACES = """() => {
    const parts = "section, input, select, [tabindex], #map, .lines, #predictions th, #next tr";
    return [...document.querySelectorAll(parts)].map(part => {
        const {x, y, width, height} = part.getBoundingClientRect();
        return `${part.id || part.tagName} ${[x, y, width, height].map(length => length.toFixed(1))}`;
    });
}"""


@functools.cache
def html_of(name):
    return PAGES[name]()


@contextlib.contextmanager
def holding_still(page, selector):
    """Brings an element into view. Within the block, neither it nor any control may move."""
    page.scroll_to(selector)
    page.settle()
    places, box = page.run(PLACES), page.box(selector)
    yield
    assert page.run(PLACES) == places, selector
    assert page.box(selector) == box, selector


def test_typing_a_number_moves_nothing_though_its_start_is_out_of_range(show):
    page = show(html_of("short"), PHONE)
    page.scroll_to("#sampling")
    with holding_still(page, "#top-p"):
        page.click("#top-p", across=0.1)
        page.fill("#top-p", "0")
        assert "must be" in page.text("#kept")
    with holding_still(page, "#top-p"):
        page.press(".", "9")
        assert page.value("#top-p") == "0.9" and "can be drawn" in page.text("#kept")


def test_a_tap_above_the_diagonal_moves_nothing(show):
    page = show(html_of("short"), PHONE)
    with holding_still(page, "#map"):
        page.click_at(page.point_at("#map", 0.9, 0.1))
        assert "comes later" in page.text("#weight")


def test_pinning_a_token_does_not_move_the_predictions(show):
    page = show(html_of("short"), PHONE)
    for token in (0, 1, 10):
        with holding_still(page, "#lens"):
            page.click(f"#tokens-{token}")
            assert page.pinned() == token


@pytest.mark.parametrize("name", dict.fromkeys(name for name, _ in USES))
def test_no_choice_changes_the_layout_at_any_width(show, name):
    page = show(html_of(name))
    for width in WIDTHS:
        page.resize(Screen(width, 800))
        places, overflowing = page.run(
            f"""() => {{
                const places = new Set([String(({PLACES})())]), overflowing = new Set();
                const lengths = [...document.querySelectorAll("#tokens span")].map(span => span.textContent.length);
                const [count, longest] = [lengths.length, lengths.indexOf(Math.max(...lengths))];
                for (const token of [0, 1, 11, longest, longest + 1, count - 1]) {{
                    for (const key of [longest, count - 1]) {{
                        pin({{token, key}});
                        places.add(String(({PLACES})()));
                        for (const box of document.querySelectorAll("body, .lines")) {{
                            const isCut = box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight;
                            if (isCut) overflowing.add(box.id || box.tagName);
                        }}
                    }}
                }}
                return [[...places], [...overflowing]];
            }}"""
        )
        assert (len(places), overflowing) == (1, []), width


@pytest.mark.parametrize(("name", "screen"), USES, ids=str)
def test_no_control_moves_when_it_is_used(show, name, screen):
    page = show(html_of(name), screen)
    options = ["#tokens-0", "#surprising > :last-child", "#tokens-11", "#heads-5", "#strongest > :nth-child(7)"]
    for option in [*options, "#weights > :last-child"]:
        with holding_still(page, option):
            if screen.pointer == "mouse":
                page.hover(option)
            page.click_at(page.point_at(option))
            assert page.on(option, "option => option.ariaSelected") == "true"
    for across, down in [(0.9, 0.1), (0.1, 0.9)]:
        with holding_still(page, "#map"):
            page.click_at(page.point_at("#map", across, down))
            assert ("comes later" in page.text("#weight")) == (across > down)
    for field in ("#temperature", "#top-k", "#top-p"):
        with holding_still(page, field):
            before = page.value(field)
            page.click_at(page.point_at(f"{field}-slider", 0.3), page.point_at(f"{field}-slider", 0.7))
            assert page.value(field) != before
        with holding_still(page, field):
            page.fill(field, "-1")
    for control in ("#tokens", "#surprising", "#key", "#heads", "#strongest", "#plot", "#weights", "#top-p-slider"):
        page.focus(control)
        page.press("End")
        with holding_still(page, control):
            page.press("Home", "Down")


def test_a_half_hidden_token_stays_under_the_finger(show):
    page = show(html_of("long"), PHONE)
    page.on("#tokens", "list => list.scrollTop = document.getElementById('tokens-105').offsetTop + 10")
    before = page.box("#tokens-105")
    page.click_at(page.point_at("#tokens-105", down=0.75))
    assert page.pinned() == 105 and page.box("#tokens-105") == before


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=str)
def test_a_selection_that_moves_up_stays_in_view(show, screen):
    page = show(inspection_page(byte_model(max_seq_len=256, num_layers=12), MANY_LINES), screen)
    for control in ("#tokens", "#surprising", "#heads", "#strongest", "#weights"):
        page.focus(control)
        page.press("End")
        page.on(control, "list => scrollBy(0, list.getBoundingClientRect().top)")  # on a phone, under the prompt
        for keys in (["Up"], 9 * ["Up"], ["Home"]):
            page.press(*keys)
            assert page.is_in_view(f"{control} [aria-selected=true]"), (control, keys)


@pytest.mark.parametrize("screen", [Screen(320, 568, "touch"), PHONE, LAPTOP], ids=str)
def test_the_maps_last_rows_can_be_reached(show, screen):
    page = show(html_of("long"), screen)
    page.scroll_to("#figure")
    x, bottom = page.point_at("#map", down=1)
    reached = set()
    for y in range(bottom - 5, bottom + 1):
        page.click_at((x, y))
        reached.add(page.pinned())
    assert reached >= {253, 254, 255}

    page.focus("#plot")
    page.press("Home", "Down")
    assert page.pinned() == 1
    key = int(page.value("#key"))
    page.press("End", "Down", "Right")
    assert (page.pinned(), int(page.value("#key"))) == (255, key + 1)
    page.press("Home")
    page.click_at((x, page.point_at("#map", down=1)[1] + 8))  # a finger that just misses
    assert page.pinned() == 255

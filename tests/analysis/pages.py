"""A page in a browser, used as a person uses it: with real clicks, taps and keystrokes."""

import io
import json
import re
from typing import NamedTuple

import pytest
from matplotlib.image import imread

from tests.models.families import byte_model
from tinygrad_gpt.text import Tokenizer

# The page's policy forbids every request, so an attempt at one is reported as a violation.
WATCH = """<script>
    var problems = [];
    addEventListener("error", event => problems.push(event.message));
    addEventListener("securitypolicyviolation", event => problems.push(event.blockedURI));
</script>"""
FRAME = '<!doctype html><iframe src="page.html" style="position: fixed; inset: 0; border: 0"></iframe>'


class Screen(NamedTuple):
    width: int
    height: int
    pointer: str = "mouse"  # or "touch", for which WebKit's driver sends a mouse's events

    def __str__(self):
        return f"{self.width}x{self.height}-{self.pointer}"


LAPTOP, PHONE = Screen(1280, 800), Screen(390, 844, "touch")


class Page:
    def __init__(self, driver, html, folder, screen):
        self.driver, self.screen = driver, screen
        self.is_framed = driver.name != "chrome"  # the others' windows cannot be as narrow as a phone, but a frame can
        (folder / "page.html").write_text(html.replace("<title>", f"{WATCH}<title>", 1), encoding="utf-8")
        (folder / "frame.html").write_text(FRAME)
        if not self.is_framed:
            self.resize(screen)  # before it loads, since changing only the kind of pointer tells a page nothing
        driver.get((folder / ("frame.html" if self.is_framed else "page.html")).as_uri())
        self.resize(screen)
        self.click("h1")  # so that keystrokes go to the frame

    def resize(self, screen):
        width, height, pointer = self.screen = screen
        if self.is_framed:
            self.driver.switch_to.default_content()
            self.on("iframe", f"frame => {{ frame.width = {width}; frame.height = {height} }}")
            self.driver.switch_to.frame(0)
        else:
            metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": pointer == "touch"}
            self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.settle()

    # Reading

    def run(self, function, *arguments):
        """Calls a JavaScript function in the page."""
        return self.driver.execute_script(f"return ({function})(...arguments)", *arguments)

    def on(self, selector, function):
        return self.run(f"selector => ({function})(document.querySelector(selector))", selector)

    def each(self, selector, function):
        return self.run(f"selector => [...document.querySelectorAll(selector)].map({function})", selector)

    def text(self, selector):
        return self.on(selector, "element => element.textContent")

    def texts(self, selector):
        return self.each(selector, "element => element.textContent")

    def value(self, selector):
        return self.on(selector, "element => element.value")

    def box(self, selector):
        return self.on(selector, "element => element.getBoundingClientRect().toJSON()")

    def pinned(self):
        """The position of the token that the readout calls pinned."""
        assert self.text("#readout").startswith("Pinned")
        return int(self.text("#readout sub"))

    def is_in_view(self, selector):
        """Whether the element's top and bottom are on the screen, with nothing over them."""
        return self.on(
            selector,
            """element => {
                const {left, right, top, bottom} = element.getBoundingClientRect();
                const at = y => document.elementFromPoint((left + right) / 2, y);
                return element.contains(at(top + 2)) && element.contains(at(bottom - 2));
            }""",
        )

    def pixels(self, selector):
        """The element as it is drawn: (rows, columns, RGB), from 0 to 1."""
        self.scroll_to(selector)
        left, top, right, bottom = (round(self.box(selector)[side]) for side in ("left", "top", "right", "bottom"))
        return imread(io.BytesIO(self.driver.get_screenshot_as_png()))[top:bottom, left:right, :3]

    # Acting

    def settle(self):
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def scroll_to(self, selector):
        self.on(selector, "element => element.scrollIntoView({block: 'nearest', inline: 'nearest'})")

    def point_at(self, selector, across=0.5, down=0.5):
        """A place on the screen, as shares of the element's width and height."""
        box = self.box(selector)
        return round(box["left"] + across * box["width"]), round(box["top"] + down * box["height"])

    def click_at(self, *path):
        """A click or a tap, or with several places a drag."""
        actions = [{"type": "pointerMove", "x": x, "y": y, "duration": 0} for x, y in path]
        actions.insert(1, {"type": "pointerDown", "button": 0})
        self._point(self.screen.pointer, [*actions, {"type": "pointerUp", "button": 0}])

    def click(self, selector, across=0.5, down=0.5):
        if not self.is_in_view(selector):
            self.scroll_to(selector)
        self.click_at(self.point_at(selector, across, down))

    def hover(self, selector):
        x, y = self.point_at(selector)
        self._point("mouse", [{"type": "pointerMove", "x": x, "y": y, "duration": 0}])

    def focus(self, selector):
        self.on(selector, "element => element.focus()")

    def press(self, *keys):
        """Characters, or names such as "Up" and "Shift+Tab". Returns the id of what then has the focus."""
        names = pytest.importorskip("selenium.webdriver").Keys
        actions = []
        for key in keys:
            chord = [getattr(names, part.upper()) if part[1:] else part for part in re.split(r"\b\+", key)]
            actions += [{"type": "keyDown", "value": part} for part in chord]
            actions += [{"type": "keyUp", "value": part} for part in reversed(chord)]
        self._perform({"type": "key", "id": "keyboard", "actions": actions})
        return self.run("() => document.activeElement.id")

    def fill(self, selector, text):
        self.on(selector, "field => { field.focus(); field.select() }")
        self.press(*text)

    def _point(self, kind, actions):
        self._perform({"type": "pointer", "id": kind, "parameters": {"pointerType": kind}, "actions": actions})

    def _perform(self, source):
        self.driver.execute("actions", {"actions": [source]})
        self.settle()


def model_of_words(words, **config):
    """A model whose whole vocabulary is `words`, so that they fill its predictions too."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [{"id": token, "content": word, **flags} for token, word in enumerate(words)]
    bpe = {"type": "BPE", "vocab": {word: token for token, word in enumerate(words)}, "merges": []}
    model = byte_model(vocab_size=len(words), **config)
    model.tokenizer = Tokenizer(json.dumps({"version": "1.0", "added_tokens": added, "model": bpe}))
    return model

import os

import pytest

from tests.analysis.browsers import BROWSERS
from tests.analysis.pages import LAPTOP, Page
from tests.models.families import byte_model


@pytest.fixture
def model():
    return byte_model()


@pytest.fixture(scope="session", params=os.environ.get("BROWSERS", "chromium").split())
def browser(request):
    return BROWSERS[request.param]


@pytest.fixture(scope="session")
def driver(browser):
    with browser() as driver:
        yield driver


@pytest.fixture
def show(driver, tmp_path):
    """Opens a page. Any error in it, and any request for another file, fails the test."""
    yield lambda html, screen=LAPTOP: Page(driver, html, tmp_path, screen)
    assert driver.execute_script("return window.problems ?? []") == []

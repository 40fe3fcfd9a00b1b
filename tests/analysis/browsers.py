"""Starts Chromium, Firefox or WebKit, with no window on the screen and no traffic of its own.

Each is given its driver's path, since Selenium would otherwise download one.
"""

import contextlib
import os
import shutil
import subprocess

import pytest

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-smooth-scrolling",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
FIREFOX_PREFERENCES = {
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "general.smoothScroll": False,
}


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"there is no {names[0]} on PATH")


def selenium():
    return pytest.importorskip("selenium.webdriver")


def chromium(forced_colours=False):
    webdriver = selenium()
    options = webdriver.ChromeOptions()
    options.binary_location = installed("chromium", "chromium-browser")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # root cannot have the sandbox
    for flag in CHROMIUM_FLAGS + ["--no-sandbox"] * is_root + ["--force-high-contrast"] * forced_colours:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(installed("chromedriver")))


def firefox(forced_colours=False):
    webdriver = selenium()
    options = webdriver.FirefoxOptions()
    options.binary_location = installed("firefox", "firefox-esr")
    for flag in ("-headless", "--width=2000", "--height=1300"):
        options.add_argument(flag)
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    options.set_preference("browser.display.document_color_use", 2 if forced_colours else 1)
    return webdriver.Firefox(options, webdriver.FirefoxService(installed("geckodriver")))


@contextlib.contextmanager
def webkit(forced_colours=False):
    if forced_colours:
        pytest.skip("WebKit has no forced colours")
    webdriver, driver_path = selenium(), installed("WebKitWebDriver")
    command = [installed("Xvfb"), "-displayfd", "1", "-screen", "0", "2000x1300x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as screen:  # it has no headless mode
        try:
            environment = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}", "GDK_BACKEND": "x11"}
            options = webdriver.WebKitGTKOptions()
            options.overlay_scrollbars_enabled = False  # they would lie over a list's last row and column
            with webdriver.WebKitGTK(options, webdriver.WebKitGTKService(driver_path, env=environment)) as driver:
                driver.set_window_size(2000, 1300)
                yield driver
        finally:
            screen.terminate()


BROWSERS = {"chromium": chromium, "firefox": firefox, "webkit": webkit}

"""A real, headless Chromium for tests of pages."""

import os
import shutil

import pytest

# Without the last four Chromium calls Google's hosts at every start.
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size=1400,1000",
    "--no-first-run",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def browser(tmp_path_factory):
    """A Selenium driver. It skips without Chromium, except in CI, where that is a failure."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    chromedriver = shutil.which("chromedriver")
    if not (chromium and chromedriver):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("chromium and chromedriver are not both on PATH")

    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    # Given a driver's path, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield driver


def console_errors(browser):
    """The errors since the last call: exceptions, `console.error` and requests that failed."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]

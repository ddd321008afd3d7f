"""A real, headless Chromium for tests of pages, on a phone's screen, a laptop's and on paper.

If JFMERGE_SCREENSHOTS names a folder, `save_screenshot` and `print_a4` leave their pictures there.
"""

import os
import shutil
import subprocess
from base64 import b64decode
from pathlib import Path

import pytest

PHONE, LAPTOP = 390, 1280
PAPER = 718
"""The width of A4 within margins of 10 mm, in CSS pixels."""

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
def browser(_chromium):
    """A Selenium driver. It skips without Chromium, except in CI, where that is a failure."""
    yield _chromium
    _chromium.get("about:blank")
    _chromium.delete_network_conditions()
    _chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    _chromium.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
    _chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    console_errors(_chromium)


@pytest.fixture(scope="module")
def _chromium(tmp_path_factory):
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


def set_width(browser, width):
    """Gives pages a viewport of `PHONE`, with touch, of `LAPTOP`, or of `PAPER`, with print styles.

    A window cannot be made as narrow as a phone, so the device is emulated.
    """
    is_phone = width == PHONE
    size = {"width": width, "height": 844 if is_phone else 800, "deviceScaleFactor": 1}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size | {"mobile": is_phone})
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
    browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print" * (width == PAPER)})


def overflow(browser):
    """The pixels by which the page is wider than its viewport."""
    return browser.execute_script(
        "const page = document.documentElement; return page.scrollWidth - page.clientWidth"
    )


def cut_off(browser, selector):
    """The first words of the elements that scroll sideways, or hide a part of their content."""
    return browser.execute_script(
        """return [...document.querySelectorAll(arguments[0])]
            .filter(each => each.scrollWidth > each.clientWidth + 1)
            .map(each => each.innerText.slice(0, 60))""",
        selector,
    )


def print_a4(browser, name):
    """Prints with a browser's defaults, so without backgrounds. Returns each page's text."""
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext, from poppler-utils, is not on PATH")
    margins = {f"margin{side}": 10 / 25.4 for side in ("Top", "Bottom", "Left", "Right")}
    paper = {"paperWidth": 210 / 25.4, "paperHeight": 297 / 25.4}
    pdf = b64decode(browser.execute_cdp_cmd("Page.printToPDF", paper | margins)["data"])
    if path := _kept(f"{name}.pdf"):
        path.write_bytes(pdf)
    command = ["pdftotext", "-layout", "-enc", "UTF-8", "-", "-"]
    text = subprocess.run(command, input=pdf, capture_output=True, check=True).stdout.decode()
    return text.split("\f")[:-1]


def save_screenshot(browser, name):
    """Saves a picture of the whole page, if pictures are asked for."""
    if path := _kept(f"{name}.png"):
        size = browser.execute_cdp_cmd("Page.getLayoutMetrics", {})["cssContentSize"]
        options = {"captureBeyondViewport": True, "clip": size | {"scale": 1}}
        path.write_bytes(
            b64decode(browser.execute_cdp_cmd("Page.captureScreenshot", options)["data"])
        )


def _kept(name):
    if not (folder := os.environ.get("JFMERGE_SCREENSHOTS")):
        return None
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder) / name

"""Reading a report in a browser, and what every report must pass at each width and on paper."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.browser import (
    PAPER,
    console_errors,
    cut_off,
    overflow,
    print_a4,
    save_screenshot,
    set_width,
)
from tests.monitoring.watched import texts

_LABELS = """
return [...document.querySelectorAll('.plot text')].map(text => {
    const size = parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().d;
    const {left, right} = text.getBoundingClientRect();
    const before = text.previousElementSibling;
    const follows = text.matches('.name') ? before.matches('.name')
        : text.matches('.x') && before.previousElementSibling.matches('.x');
    return {size, left, right, follows, text: text.textContent};
})"""


def open_report(browser, folder, width):
    set_width(browser, width)
    browser.get((folder / "report.html").as_uri())


def rows(browser, selector, number=0):
    """The cells of a table's rows, by the text of the first. A later row replaces an earlier."""
    lines = texts(browser, selector)[number].splitlines()
    return {cells[0]: cells[1:] for cells in (line.split("\t") for line in lines)}


def facts(browser):
    return dict(zip(texts(browser, ".origin dt"), texts(browser, ".origin dd"), strict=True))


def linked_files(browser):
    links = browser.execute_script("return [...document.links].map(link => link.href)")
    return {Path(unquote(urlsplit(link).path)) for link in links if "#" not in link}


def outputs_in(folder):
    return set(folder.glob("[!.]*")) - {folder / "report.html"}


def assert_readable(browser, width, name):
    """Checks the open page. On paper it returns the text of the printed pages."""
    assert overflow(browser) == 0
    # Only on a phone may a table scroll, and not the first two.
    whole = ".scroll:has(.one, .diagnoses, .worst)" if width < PAPER else ".scroll"
    assert cut_off(browser, whole) == []
    labels = browser.execute_script(_LABELS)
    assert min(label["size"] for label in labels) >= 10.5
    assert [x["text"] for x in labels if x["left"] < 0 or x["right"] > width] == []
    pairs = pairwise(labels)
    assert [b["text"] for a, b in pairs if b["follows"] and b["left"] < a["right"]] == []
    assert console_errors(browser) == []
    if width != PAPER:
        return save_screenshot(browser, f"{name}-{width}")
    pages = print_a4(browser, name)
    _assert_titles_keep_their_plots(browser, pages)
    return pages


def _assert_titles_keep_their_plots(browser, pages):
    """A title that has lost its plot, table or section would end its page."""
    titles = {*texts(browser, ".heading, .opening .line, .plot .title, caption")}
    ends = [page.strip().splitlines()[-1].strip() for page in pages]
    words = [re.sub(r"\s", "", title) for title in titles if title]
    assert [end for end in ends if re.sub(r"\s", "", end).endswith(tuple(words))] == []

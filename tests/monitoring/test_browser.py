from tests.browser import LAPTOP, PAPER, PHONE, console_errors, overflow, print_a4, set_width


def test_a_script_error_is_seen_once(browser, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("<script>missing()</script>")
    browser.get(page.as_uri())
    [error] = console_errors(browser)
    assert "missing is not defined" in error
    assert console_errors(browser) == []


def test_a_page_is_laid_out_for_a_phone_a_laptop_and_paper(browser, tmp_path):
    page = tmp_path / "page.html"
    page.write_text(
        '<!DOCTYPE html><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<body style="margin: 0"><p style="width: 780px">one<p style="break-before: page">two'
    )
    for width in (PHONE, LAPTOP, PAPER):
        set_width(browser, width)
        browser.get(page.as_uri())
        assert overflow(browser) == max(780 - width, 0)
        assert browser.execute_script("return matchMedia('print').matches") == (width == PAPER)
    assert [text.strip() for text in print_a4(browser, "two pages")] == ["one", "two"]

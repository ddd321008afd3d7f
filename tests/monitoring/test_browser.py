from tests.browser import console_errors


def test_a_script_error_is_seen_once(browser, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("<script>missing()</script>")
    browser.get(page.as_uri())
    [error] = console_errors(browser)
    assert "missing is not defined" in error
    assert console_errors(browser) == []

import re
import time

import pytest

import jfmerge
from tests.browser import console_errors
from tests.cluster.commands import MOST_SECONDS
from tests.helpers import ROOT, output_of, read_summary
from tests.monitoring.watched import MARKUP, PLOTS, screenshot, show, texts

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
jupyter_client = pytest.importorskip("jupyter_client")

THEMES = {"light": ("#fff", "rgb(33, 33, 33)"), "dark": ("#111", "rgb(238, 238, 238)")}


@pytest.fixture(autouse=True)
def _without_the_users_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("JFMERGE_SCHEDULER", raising=False)


@pytest.fixture
def kernel():
    """The client of a running kernel. Like nbclient's, it listens on 127.0.0.1 by default."""
    manager, client = jupyter_client.manager.start_new_kernel(startup_timeout=MOST_SECONDS)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_notebook_runs_and_its_outputs_show_in_a_browser(browser, tmp_path):
    notebook = nbformat.read(ROOT / "workflows" / "notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    pieces = [output.data["text/html"] for output in outputs if "data" in output]
    first, second = (
        read_summary(tmp_path / "notebook-demo" / name)["corrections"]["terms"]
        for name in ("lysozyme", "uncorrected")
    )
    assert first and not second

    browser.set_window_size(1000, 1000)
    for theme, (paper, ink) in THEMES.items():
        style = f"background: {paper}; color: {ink}"
        show(browser, tmp_path / f"{theme}.html", "<hr>".join(pieces), style)
        live, result, watched, *campaign, cluster = texts(browser, ".jfm")
        assert live.startswith("lysozyme ok")
        assert "CC½" in result
        assert watched.startswith("uncorrected ok")
        assert len(campaign) == 5
        assert "7 ok" in cluster
        *frames, one, two, _, _, _ = texts(browser, ".dataframe tbody tr")
        assert [row.split()[1] for row in frames] == ["121", *map(str, range(301, 307))]
        assert {one.split()[0], two.split()[0]} == {"x02", "x05"}, "those with a ligand lead"
        assert "/jfmerge" in cluster
        assert len(texts(browser, ".readings")) == PLOTS
        assert len(texts(browser, ".plot .shaded")) == 4, "the blank frames, in each plot"
        label = browser.find_element("css selector", ".plot text")
        assert label.value_of_css_property("fill") == ink
        assert "Trust" not in result
        assert re.fullmatch(r'".* to .* Å\\a CC½ [01]\.\d+\\a CCanom .*"', hover(browser))
        screenshot(browser, f"notebook-{theme}")
    assert console_errors(browser) == []


def hover(browser):
    """What the first plot by resolution shows with the pointer in its middle."""
    from selenium.webdriver import ActionChains

    area = browser.find_element("css selector", ".section:not(.wide) .readings")
    ActionChains(browser, duration=0).move_to_element(area).perform()
    return browser.execute_script(
        "return getComputedStyle(document.querySelector('.readings :hover'), '::after').content"
    )


def test_a_jobs_view_keeps_current_while_the_kernel_is_free(service, kernel, partials, tmp_path):
    views = {}

    def take(message):
        if message["msg_type"] in ("display_data", "update_display_data"):
            content = message["content"]
            views[content["transient"]["display_id"]] = content["data"]["text/html"]
        assert message["msg_type"] not in ("error", "stream"), message["content"]
        return message["parent_header"].get("msg_id"), message["content"].get("execution_state")

    def run(code):
        # `execute_interactive` would drop the updates of earlier cells' views.
        done = kernel.execute(code), "idle"
        while take(kernel.get_iopub_msg(timeout=MOST_SECONDS)) != done:
            pass

    def last_view_with(text):
        deadline = time.monotonic() + MOST_SECONDS
        while text not in (view := list(views.values())[-1]):
            take(kernel.get_iopub_msg(timeout=max(deadline - time.monotonic(), 0)))
        return view

    run(f"import jfmerge; cluster = jfmerge.connect({service.cluster.address!r})")
    with service.memory_held():
        run(f"cluster.submit({str(partials)!r}, {str(tmp_path / MARKUP)!r})")
        assert "<img" not in last_view_with("held up by job holder")
        run("1 + 1")
    last_view_with('class="state ok"')

    with service.memory_held():
        orphan = service.cluster.submit(partials)
        run(f"cluster.job({orphan.id!r})")
        last_view_with("held up by job holder")
        run("cluster.close()")
        last_view_with("No longer updated")
        orphan.cancel()
    assert len(views) == 2


def test_outside_jupyter_watch_draws_a_bar(service, partials, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    job = service.cluster.submit(partials)
    job.watch()
    printed = capsys.readouterr()
    assert "━" in printed.err
    assert re.search(rf"{job.id} +\S+ +ok", printed.out)
    # It came through the scheduler, and not from a folder.
    assert job.result()._repr_html_().count('class="plot"') == PLOTS
    assert len(job.result().frames) == job.result().summary["sweeps"][0]["frames"]
    with pytest.raises(jfmerge.InputError, match="only if it has a folder"):
        job.result().observations  # noqa: B018


def test_watch_shows_a_failure_and_leaves_raising_to_result(service, tmp_path, capsys):
    (broken := tmp_path / "broken.mtz").write_text("no reflections")
    job = service.cluster.submit(broken)
    job.watch()
    with pytest.raises(jfmerge.InputError) as error:
        job.result()
    assert str(error.value) in capsys.readouterr().out


def test_a_result_imports_nothing_for_display_until_it_is_shown():
    script = "import sys, jfmerge; jfmerge.Result; print({'jinja2', 'IPython'} & {*sys.modules})"
    assert output_of("-c", script) == "set()\n"

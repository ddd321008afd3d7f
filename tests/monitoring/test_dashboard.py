import re

import dask
import pytest

from jfmerge.report.jobs import overview_html
from tests.browser import (
    LAPTOP,
    PAPER,
    PHONE,
    console_errors,
    cut_off,
    overflow,
    save_screenshot,
    set_width,
)
from tests.cluster.commands import until
from tests.helpers import output_of
from tests.monitoring.watched import MARKUP, bare_scheduler, fetch, texts


def test_the_page_follows_jobs_through_a_wait_for_memory(service, browser, partials, tmp_path):
    cluster = service.cluster
    browser.get(f"{service.server}/status")
    browser.find_element("link text", "Jfmerge").click()
    until(lambda: texts(browser, ".workers"))
    assert texts(browser, ".navbar .active") == ["Jfmerge"]
    browser.execute_script("window.neverReloaded = true")

    def row_of(job):
        return "".join(row for row in texts(browser, ".jobs tbody") if job.id in row)

    (broken := tmp_path / f"{MARKUP}.mtz").write_text("no reflections")
    cluster.submit(broken, tmp_path / "broken").wait()
    cluster.submit(partials, tmp_path / "thaumatin").wait()
    with service.memory_held():
        held = cluster.submit(partials, tmp_path / MARKUP)
        [wait] = until(lambda: texts(browser, ".waits tbody tr"))
        queued = cluster.submit(partials, tmp_path / "insulin", priority=7)
        assert all(part in wait for part in (held.id, MARKUP, "job holder"))
        until(lambda: "waits for its turn on a worker\t7" in row_of(queued))
        assert MARKUP in row_of(held).partition("\trunning")[0]
        assert any(MARKUP in error for error in texts(browser, ".jobs .error"))
        share = browser.execute_script(
            "const part = document.querySelector('.bar .reserved');"
            "return part.offsetWidth / part.parentNode.offsetWidth"
        )
        assert share > 0.99
        for width in (PHONE, PAPER, LAPTOP):
            set_width(browser, width)
            assert (overflow(browser), cut_off(browser, ".scroll")) == (0, [])
            save_screenshot(browser, f"dashboard-busy-{width}")
    until(lambda: "\tok\t" in row_of(held) and "\tok\t" in row_of(queued))
    until(lambda: not texts(browser, ".waits"))

    assert browser.execute_script("return window.neverReloaded")
    assert texts(browser, ".jfm img") == []
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r=>r.name)"
    )
    assert all(url.startswith(service.server) for url in loaded)
    assert console_errors(browser) == []


def test_the_page_works_under_a_prefix_and_says_when_the_scheduler_has_gone(browser, partials):
    with bare_scheduler(http_prefix="/beamline") as (cluster, server):
        [link] = re.findall(r'href="(.*?)"', cluster._repr_html_())
        assert link == f"{server}/beamline/jfmerge"
        browser.get(link)
        cluster.submit(partials)
        until(lambda: "waits for a worker" in "".join(texts(browser, ".jobs")))
        assert not browser.find_element("id", "lost").is_displayed()
        assert console_errors(browser) == []
    until(browser.find_element("id", "lost").is_displayed, 30)
    assert cluster._repr_html_() is None


def test_the_link_follows_dasks_setting_for_a_proxy(service):
    with dask.config.set({"distributed.dashboard.link": "/proxy/{port}/status"}):
        html = service.cluster._repr_html_()
    assert f'href="/proxy/{service.server.rpartition(":")[2]}/jfmerge"' in html


def test_other_schedulers_of_the_process_do_not_repeat_the_link(service):
    pytest.importorskip("bokeh")
    with bare_scheduler() as (_, server):
        for each in (server, service.server):
            assert fetch(f"{each}/status").count('href="jfmerge"') == 1


def test_a_scheduler_without_bokeh_and_prometheus_client_has_the_page():
    script = """
import sys
sys.modules["bokeh"] = sys.modules["prometheus_client"] = None
from tests.monitoring.watched import bare_scheduler, fetch
with bare_scheduler() as (cluster, server):
    print(cluster.jobs(), fetch(server + "/jfmerge"), fetch(server + "/metrics"))
"""
    printed = output_of("-c", script)
    assert "No jobs." in printed
    assert "Prometheus metrics are not available" in printed


def test_of_thousands_of_jobs_the_next_and_the_last_are_listed(service, partials):
    record = service.cluster.submit(partials).cancel()
    jobs = [record | {"id": f"ended{n}", "ended": record["ended"] + n} for n in range(1000)]
    jobs += [record | {"id": f"queued{n}", "state": "queued", "priority": n} for n in range(1000)]
    html = overview_html(jobs, [])
    listed = re.findall(r"<td>((?:ended|queued)\d+)</td>", html)
    assert listed == [f"{kind}{n}" for kind in ("queued", "ended") for n in range(999, 974, -1)]
    assert "1000 queued" in html
    assert "975 later in the queue, and 975 that ended earlier" in html

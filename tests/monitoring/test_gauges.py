import re
import shutil
import subprocess

import pytest
import yaml

from tests.cluster.commands import until
from tests.helpers import ROOT
from tests.monitoring.watched import bare_scheduler, fetch, metrics

prometheus_client = pytest.importorskip("prometheus_client")

ALERTS = ROOT / "deploy" / "prometheus"


def test_gauges_follow_a_wait_for_memory(service, partials):
    cluster, server = service.cluster, service.server
    until(lambda: cluster.workers()[0]["memory"])
    before = metrics(server)
    with service.memory_held():
        held = cluster.submit(partials)
        until(lambda: metrics(server)["jfmerge_waiting_steps", "cpu"] == 1)
        queued = cluster.submit(partials)
        during = metrics(server)
        queued.cancel()
    held.wait()
    until(lambda: metrics(server)["jfmerge_waiting_steps", "cpu"] == 0)
    after = metrics(server)

    assert during["jfmerge_jobs", "running"] == during["jfmerge_jobs", "queued"] == 1
    assert (during["jfmerge_workers", "cpu"], during["jfmerge_workers", "gpu"]) == (1, 0)
    assert during["jfmerge_oldest_wait_seconds", "cpu"] > 0
    assert during["jfmerge_oldest_queued_seconds",] > 0
    assert during["jfmerge_memory_limit_bytes", "cpu", "0"] == service.limit
    assert during["jfmerge_memory_reserved_bytes", "cpu", "0"] == service.limit - 2**10
    assert after["jfmerge_jobs", "running"] == after["jfmerge_oldest_wait_seconds", "cpu"] == 0
    for state, more in {"ok": 1, "cancelled": 1, "failed": 0}.items():
        key = ("jfmerge_jobs_ended_total", state)
        assert after[key] - before[key] == more
    # Jobs add no series.
    assert before.keys() == during.keys() == after.keys()


def test_schedulers_of_one_process_keep_their_gauges_apart(partials):
    with bare_scheduler(dashboard=False) as (_, idle):
        with bare_scheduler(dashboard=False) as (cluster, busy):
            cluster.submit(partials)
            assert [metrics(each)["jfmerge_jobs", "queued"] for each in (busy, idle)] == [1, 0]
        assert metrics(idle)["jfmerge_jobs", "queued"] == 0
    assert b"jfmerge_" not in prometheus_client.generate_latest()


def test_the_alert_rules_name_only_series_that_are_served(service):
    from prometheus_client.parser import text_string_to_metric_families

    until(lambda: service.cluster.workers()[0]["memory"])
    families = text_string_to_metric_families(fetch(f"{service.server}/metrics"))
    served = [sample for family in families for sample in family.samples]
    (group,) = yaml.safe_load((ALERTS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\b((?:jfmerge|dask)_\w+)(?:\{(.*?)\})?", rule["expr"])
        # Prometheus itself makes `up`, and the labels `job` and `instance`.
        assert selectors or rule["expr"].startswith("up{")
        labels = {"job", "instance"}
        for name, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
            found = [x for x in served if x.name == name and x.labels.items() >= wanted]
            assert found, f"{rule['alert']} needs {name}{{{matchers}}}"
            labels |= found[0].labels.keys()
        assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= labels


@pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool, from Prometheus, is not on PATH"
)
def test_the_alert_rules_fire_when_they_should():
    subprocess.run(["promtool", "test", "rules", ALERTS / "alerts_test.yml"], check=True)

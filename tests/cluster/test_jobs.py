"""Submitting, following and cancelling jobs, in Python and with the commands."""

import json
import os
import resource
import shutil
import signal

import pytest
from distributed import Nanny

import jfmerge
from jfmerge import InputError, ResourceError
from jfmerge.pipeline.output.folder import open_output
from jfmerge.pipeline.output.record import read_record, touch_records
from tests.cli.refusals import results_in
from tests.cluster.commands import until
from tests.cluster.hooks import holding, hooked_cluster
from tests.helpers import assert_identical, merge, printed_by, python, read_summary


@pytest.fixture(scope="module")
def both():
    with hooked_cluster(1, worker_timeout=2, JFMERGE_JOBS="1") as pair:
        yield pair


@pytest.fixture
def cluster(both):
    return both[0]


def test_a_job_runs_on_after_its_client_has_gone(cluster, partials, tmp_path):
    with holding(tmp_path, "prepare"), jfmerge.connect(cluster.address) as brief:
        submitted = brief.submit(partials, tmp_path / "out", d_min=4)
        with pytest.raises(TimeoutError):
            submitted.wait(0.1)
    job = cluster.job(submitted.id)
    assert_identical(job.result(), merge(partials, d_min=4))
    status = job.status()
    assert "merged.mtz" in status.pop("outcome")["files"]
    assert status == read_record(tmp_path / "out").as_dict()
    assert job.status() in cluster.jobs()
    assert "stage: corrections" in job.logs()


def test_jobs_start_by_priority_and_then_in_order(cluster, partials, tmp_path):
    priorities = {"first": 0, "low": -1, "usual": 0, "urgent": 5, "also usual": 0}
    with holding(tmp_path, "prepare") as reached:
        jobs = []
        for name, priority in priorities.items():
            jobs.append(cluster.submit(partials, tmp_path / name, priority=priority))
            reached()
        assert read_record(tmp_path / "low").state == "queued"
    records = sorted((job.wait() for job in jobs), key=lambda record: record["started"])
    assert [each["name"] for each in records] == ["first", "urgent", "usual", "also usual", "low"]


def test_one_folder_takes_one_job(cluster, partials, tmp_path):
    with holding(tmp_path, "prepare"):
        job = cluster.submit(partials, tmp_path / "out")
        assert cluster.submit(partials, tmp_path / "out").id == job.id
        with pytest.raises(InputError, match=f"another job is writing to .*{job.id}"):
            cluster.submit(partials, tmp_path / "out", d_min=4)
        with pytest.raises(InputError, match=f"another job is writing to .*{job.id}"):
            cluster.submit(partials, tmp_path / "out", name="xt/peak")
    job.wait()
    later = cluster.submit(partials, tmp_path / "out", d_min=4)
    assert later.result().summary["d_min"] >= 4
    assert later.id not in job.logs()
    with pytest.raises(InputError, match="has replaced the results"):
        job.result()


def test_a_folder_tells_of_its_job_at_once_and_one_in_use_is_refused(cluster, partials, tmp_path):
    with open_output(tmp_path), pytest.raises(InputError, match="another job is writing"):
        cluster.submit(partials, tmp_path)
    for d_min in (4, 5):
        job = cluster.submit(partials, tmp_path, d_min=d_min)
        assert read_record(tmp_path).id == job.id
        job.wait()


def test_a_queued_job_whose_scheduler_is_silent_counts_as_interrupted(cluster, partials, tmp_path):
    with holding(tmp_path, "ingest"):
        jobs = [cluster.submit(partials, tmp_path / name) for name in "ab"]
        record = read_record(tmp_path / "b")
        os.utime(tmp_path / "b" / "job.json", (0, 0))
        assert (record.state, read_record(tmp_path / "b").state) == ("queued", "interrupted")
        touch_records([record])
        assert read_record(tmp_path / "b").state == "queued"
    assert [job.wait()["state"] for job in jobs] == ["ok", "ok"]


def test_a_job_that_waits_its_turn_can_be_cancelled(cluster, partials, tmp_path):
    with holding(tmp_path, "ingest"):
        first, second = (cluster.submit(partials, tmp_path / name) for name in "ab")
        assert second.cancel()["state"] == "cancelled"
    assert first.wait()["state"] == first.cancel()["state"] == "ok"
    assert (
        read_summary(tmp_path / "b")["status"] == read_record(tmp_path / "b").state == "cancelled"
    )
    with pytest.raises(jfmerge.CancelledError):
        second.result()


def test_a_cancelled_job_frees_its_memory_and_resumes_later(device, partials, tmp_path):
    def held():
        memories = [worker["memory"].get(device.name) for worker in cluster.workers()]
        return [own and own["resident"] + own["evicted"] + own["reserved"] for own in memories]

    with hooked_cluster(2, device.name) as (cluster, client):
        with holding(tmp_path, "error_model") as reached:
            job = cluster.submit(partials, tmp_path / "out", block_rows=10000)
            reached()
            until(lambda: any(held()))
            cluster._ask("cancel", job=job.id)
        assert job.wait()["state"] == read_summary(tmp_path / "out")["status"] == "cancelled"
        until(lambda: held() == [0, 0] and not any(client.has_what().values()))
        until(lambda: not any(client.run(lambda: device.memory.cached()).values()))
        again = cluster.submit(partials, tmp_path / "out", block_rows=10000).result()
    assert "corrections" in again.summary["resumed"]
    assert_identical(again, merge(partials, device=device, block_rows=10000))


def test_jobs_of_several_blocks_share_two_small_workers(device, data, tmp_path):
    source, options = data / "reflections" / "simulated_partials.nxs", {"block_rows": 8000}
    with hooked_cluster(2, device.name, JFMERGE_MEMORY_LIMIT="9MiB") as (cluster, _):
        jobs = [cluster.submit(source, tmp_path / name, **options) for name in "ab"]
        oversize = cluster.submit(source, tmp_path / "oversize")
        usual = merge(source, device=device, **options)
        for job in jobs:
            assert_identical(usual, job.result())
        with pytest.raises(ResourceError, match=r"^too large: .* the worker's memory limit"):
            oversize.result()


def test_a_worker_without_room_fails_the_job_and_keeps_the_earlier_results(
    both, partials, tmp_path
):
    cluster, client = both
    before = results_in(merge(partials, tmp_path, d_min=5).output)
    (usual,) = client.run(resource.getrlimit, resource.RLIMIT_FSIZE).values()
    client.run(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, usual[1]))
    try:
        with pytest.raises(ResourceError, match=f"cannot write to {tmp_path}: File too large"):
            cluster.submit(partials, tmp_path, resume=False).result()
    finally:
        client.run(resource.setrlimit, resource.RLIMIT_FSIZE, usual)
    assert results_in(tmp_path) == before


def test_ctrl_c_during_the_submission_cancels_the_job(cluster, partials, tmp_path, monkeypatch):
    def ask(self, handler, usual=jfmerge.Cluster._ask, **arguments):
        reply = usual(self, handler, **arguments)
        if handler == "submit" and arguments["record"].name == "second":
            signal.raise_signal(signal.SIGTERM)
        return reply

    monkeypatch.setattr(jfmerge.Cluster, "_ask", ask)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with holding(tmp_path, "ingest"), pytest.raises(KeyboardInterrupt) as raised:
        first = cluster.submit(partials, tmp_path / "first", d_min=5)
        jfmerge.run(partials, tmp_path / "second", scheduler=cluster.address)
    signal.signal(signal.SIGTERM, usual)
    assert raised.value.__notes__ == ["no results were written"]
    assert (read_record(tmp_path / "second").state, first.wait()["state"]) == ("cancelled", "ok")


def test_a_job_without_a_folder_ends_with_its_client(cluster, partials, tmp_path):
    with holding(tmp_path, "prepare"):
        cluster.submit(partials, tmp_path / "out")
        with jfmerge.connect(cluster.address) as brief:
            orphan = brief.submit(partials).id
        assert cluster.job(orphan).wait()["state"] == "cancelled"


def test_a_gpu_job_without_a_gpu_worker_fails_by_the_deadline(cluster, partials, tmp_path):
    job = cluster.submit(partials, tmp_path, device="gpu")
    with pytest.raises(ResourceError, match="no worker of the cluster can use a GPU"):
        job.result(60)
    assert (read_summary(tmp_path)["status"], job.status()["fault"]) == ("failed", "no_worker")


def test_a_path_that_a_worker_cannot_use_is_refused_at_submission(cluster, partials, tmp_path):
    known = cluster.jobs()
    with pytest.raises(InputError, match=r"missing\.mtz: no such file"):
        cluster.submit(tmp_path / "missing.mtz", tmp_path / "out")
    with pytest.raises(InputError, match="cannot write to"):
        cluster.submit(partials, partials / "out")
    # A path that truly means one thing here and another in the worker's process.
    with partials.open("rb") as file:
        os.dup2(file.fileno(), 777)
        try:
            with pytest.raises(InputError, match=r"fd/777: the worker tcp://\S+ cannot see it"):
                cluster.submit("/proc/self/fd/777", tmp_path / "out")
        finally:
            os.close(777)
    assert [job["id"] for job in cluster.jobs()] == [job["id"] for job in known]
    assert not (tmp_path / "out").exists()


def test_other_code_on_either_side_is_reported_at_submission(both, partials, tmp_path):
    cluster, client = both
    package = shutil.copytree(os.path.dirname(jfmerge.__file__), tmp_path / "other" / "jfmerge")  # noqa: PTH120
    with (package / "errors.py").open("a") as file:
        file.write("# Another commit.\n")
    command = ("-m", "jfmerge", "submit", partials, "-o", tmp_path / "out")
    refused = python(*command, cwd=package.parent, JFMERGE_SCHEDULER=cluster.address)
    assert refused.returncode == 3
    assert refused.stderr.startswith("jfmerge: version mismatch: the scheduler has jfmerge 0.")

    other = f"import sys\nsys.path.insert(0, {str(package.parent)!r})\n"
    other += "[sys.modules.pop(name) for name in list(sys.modules) if name.startswith('jfmerge')]"
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    async def start():
        return await Nanny(cluster.address, nthreads=1, preload=[other], **loopback)

    nanny = client.sync(start)
    try:
        until(lambda: len(cluster.workers()) == 2)
        with pytest.raises(
            ResourceError, match=f"version mismatch: the worker {nanny.worker_address}"
        ):
            cluster.submit(partials, tmp_path / "out")
    finally:
        client.sync(nanny.close)
    until(lambda: len(cluster.workers()) == 1)
    assert not (tmp_path / "out").exists()


def test_the_commands(cluster, partials, tmp_path):
    def command(*args):
        return python("-m", "jfmerge", *args, cwd=tmp_path, JFMERGE_SCHEDULER=cluster.address)

    def printed(*args):
        return printed_by(*args, JFMERGE_SCHEDULER=cluster.address)

    def exit_code(*args):
        with pytest.raises(jfmerge.JfmergeError) as raised:
            printed(*args)
        return raised.value.exit_code

    with holding(tmp_path, "prepare") as reached:
        good = command("submit", partials, "-o", "good", "--d-min=4").stdout.strip()
        reached()
        queued = cluster.submit(partials, tmp_path / "line\nbreak").id
        bad = cluster.submit(partials, tmp_path / "bad", d_max=1).id
        table = printed("status")
        assert f"{good}  good" in table
        assert "'line\\nbreak'" in table
        assert exit_code("wait", tmp_path / "good", "--timeout=0.1") == 3
        assert json.loads(printed("cancel", queued, "--json"))[0]["state"] == "cancelled"
    ended = command("wait", good, bad, "--json")
    assert [job["state"] for job in json.loads(ended.stdout)] == ["ok", "failed"]
    assert ended.returncode == 2
    assert ended.stderr.startswith(f"jfmerge: job {bad}: none of the")
    assert "0 of 1" in printed("status", "--workers")
    assert exit_code("status", "nothing") == 2
    # A folder answers without the cluster.
    log = printed_by("logs", "--follow", tmp_path / "good")
    assert log == cluster.job(good).logs()
    assert "--d-min=4" in log
    assert python("-m", "jfmerge", "wait", tmp_path / "line\nbreak").returncode == 4

"""Workers, schedulers and clients that are killed, as real processes."""

import os
import signal
from contextlib import ExitStack
from functools import partial

import gemmi
import pytest

import jfmerge
from jfmerge.cluster.network import client_of
from jfmerge.pipeline.output.record import read_record
from jfmerge.records.timing import STAGES
from tests.cluster.commands import MOST_SECONDS, alive, running, running_cluster, until
from tests.cluster.hooks import HOOKS, holding, hooked_cluster
from tests.helpers import assert_identical, merge, python, read_summary

IN_BLOCKS = {"block_rows": 7000}
# Each death costs the start of a worker, so all of them are only tried when asked for.
KILLED_AT = ("frame_scales", "corrections", "write")
if os.environ.get("JFMERGE_TEST_EVERY_STAGE"):
    KILLED_AT = STAGES


def assert_same_files(result, other):
    assert_identical(result, other)
    for name in ("merged.mtz", "unmerged.mtz"):
        assert (result.output / name).read_bytes() == (other.output / name).read_bytes()


def is_at(job, attempt, stage):
    record = job.status()
    return (record["attempts"], record["stage"]) == (attempt, stage)


def is_whole_again(cluster, dead):
    return len({worker["pid"] for worker in cluster.workers()} - {dead}) == 2


def test_a_worker_killed_at_each_stage_changes_no_bit(device, partials, tmp_path):
    points = (*KILLED_AT, "publish")
    for point in points:
        (tmp_path / f"kill-{point}").touch()
    with hooked_cluster(1, device.name) as (cluster, _):
        job = cluster.submit(partials, tmp_path / "out")
        result, record = job.result(), job.status()
    assert not list(tmp_path.glob("kill-*"))
    assert record["attempts"] == len(points) + 1
    assert {"ingest", "fulls", "corrections", "poor_parts"} <= set(record["resumed"])
    assert_same_files(result, merge(partials, tmp_path / "undisturbed", device))


def test_a_worker_with_blocks_killed_at_each_stage_changes_no_bit(device, partials, tmp_path):
    """The one that does not drive the job dies, and is back before it dies again."""
    with hooked_cluster(2, device.name) as (cluster, client), ExitStack() as later:
        holds = {stage: later.enter_context(ExitStack()) for stage in KILLED_AT}
        reached = {
            stage: hold.enter_context(holding(tmp_path, stage)) for stage, hold in holds.items()
        }
        job, with_blocks = cluster.submit(partials, tmp_path / "out", **IN_BLOCKS), []
        for stage, hold in holds.items():
            reached[stage]()
            other = min(cluster.workers(), key=lambda worker: len(worker["jobs"]))
            if client.has_what()[other["address"]]:
                with_blocks.append(stage)
            os.kill(other["pid"], signal.SIGKILL)
            until(partial(is_whole_again, cluster, other["pid"]))
            hold.close()
        result = job.result()
        assert job.status()["attempts"] == 1
        assert "making the blocks again" in job.logs()
    assert set(with_blocks) >= set(KILLED_AT) - {"ingest", "prepare", "write"}
    assert_same_files(result, merge(partials, tmp_path / "undisturbed", device, **IN_BLOCKS))


def test_the_driver_of_several_blocks_can_die_and_a_job_that_always_kills_fails(partials, tmp_path):
    with hooked_cluster(2) as (cluster, client):
        (tmp_path / "kill-error_model").touch()
        job = cluster.submit(partials, tmp_path / "out", **IN_BLOCKS)
        assert_same_files(job.result(), merge(partials, tmp_path / "undisturbed", **IN_BLOCKS))
        assert job.status()["attempts"] == 2
        until(lambda: not any(client.has_what().values()))

        with holding(tmp_path, "prepare"):
            job = cluster.submit(partials, tmp_path / "out", d_min=4)
            for attempt in (1, 2, 3):
                until(partial(is_at, job, attempt, "prepare"))
                (driver,) = (worker for worker in cluster.workers() if worker["jobs"])
                os.kill(driver["pid"], signal.SIGKILL)
        with pytest.raises(jfmerge.ResourceError, match="lost 3 workers in the stage"):
            job.result()
        # Dask can time out when it closes a worker that is starting again.
        until(lambda: len(cluster.workers()) == 2)
    assert read_record(tmp_path / "out").fault == "lost_worker"
    assert read_summary(tmp_path / "out")["status"] == "failed"
    assert read_summary(tmp_path / "out", "summary.previous.json")["status"] == "ok"


def test_a_job_whose_last_worker_leaves_fails_instead_of_waiting(partials, tmp_path):
    with hooked_cluster(1, worker_timeout=1) as (cluster, client):
        with holding(tmp_path, "fulls") as reached:
            job = cluster.submit(partials, tmp_path / "out")
            reached()
            client.cluster.scale(0)
            until(lambda: not cluster.workers())
        with pytest.raises(jfmerge.ResourceError, match="has no worker, and none came in 1 s"):
            job.result(MOST_SECONDS)


def assert_nothing_half_written(folder, earlier):
    assert (folder / "merged.mtz").read_bytes() == earlier
    assert gemmi.read_mtz_file(str(folder / "unmerged.mtz")).nreflections > 0
    assert merge(folder / "store.zarr").summary["status"] == "ok"


def test_a_rerun_finishes_after_the_client_and_then_the_scheduler_is_killed(partials, tmp_path):
    out = tmp_path / "out"
    earlier = (merge(partials, out, d_min=5).output / "merged.mtz").read_bytes()
    with running_cluster(tmp_path, "--device=cpu") as ours, client_of(ours.address) as client:
        client.wait_for_workers(1)
        client.run(exec, HOOKS, {})
        command = ("run", partials, "-o", out, "--scheduler", ours.address)
        command += ("--space-group=input",)
        with holding(tmp_path, "corrections") as reached:
            with running(tmp_path / "first", *command, "--d-min=all") as first:
                reached()
                first.stop(signal.SIGKILL)
            assert_nothing_half_written(out, earlier)
            with jfmerge.connect(ours.address) as cluster:
                job = cluster.submit(partials, out, space_group="input", d_min="all")
                assert [record["id"] for record in cluster.jobs()] == [job.id]
        with jfmerge.connect(ours.address) as cluster:
            assert_identical(cluster.job(job.id).result(), merge(partials))

        earlier, family = (out / "merged.mtz").read_bytes(), ours.family()
        with (
            holding(tmp_path, "error_model") as reached,
            running(tmp_path / "second", *command, "--d-min=4") as second,
        ):
            reached()
            client.close()
            ours.process.kill()
            assert second.process.wait(MOST_SECONDS) == 3
            until(lambda: not alive(family))
        assert second.log.startswith("jfmerge: lost contact with the scheduler")
        assert len(second.log.splitlines()) == 1
    assert_nothing_half_written(out, earlier)
    assert "interrupted" in python("-m", "jfmerge", "status", out).stdout
    again = merge(partials, out, d_min=4)
    assert again.summary["resumed"][-1] == "corrections"
    assert_identical(again, merge(partials, d_min=4))


def test_a_worker_that_is_about_to_restart_begins_no_task(partials, tmp_path):
    def lose_the_context_in_every_job():
        from jfmerge.cluster import worker_plugin
        from jfmerge.compute.cpu import Cpu
        from jfmerge.errors import LostWorkerError

        def fail(*_):
            worker_plugin.this_worker()._restart_soon("a fault")
            raise LostWorkerError("the device failed")

        # Long enough for the job to come back several times.
        Cpu.grams, worker_plugin._RESTART_SECONDS = fail, 1.5

    with (
        running_cluster(tmp_path, "--device=cpu", "--workers=1") as ours,
        jfmerge.connect(ours.address) as cluster,
    ):
        until(cluster.workers)
        with client_of(ours.address) as client:
            client.run(lose_the_context_in_every_job)
        job = cluster.submit(partials, tmp_path / "out")
        assert job.result().summary["status"] == "ok"
        assert job.status()["attempts"] == 2

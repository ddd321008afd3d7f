"""Passes as real processes, on `jfmerge cluster`.

JFMERGE_TEST_DATA_SETS=100 gives the large batch its full size; pytest -s shows its figures.
"""

import json
import os
import signal
import socket
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import jfmerge
from tests.batch.trees import (
    arguments,
    command,
    data_set,
    jobs_begun,
    new_pass,
    put,
    run_pass,
    states,
    table,
)
from tests.cluster.commands import running, running_cluster, until
from tests.formats import handmade

COUNT = int(os.environ.get("JFMERGE_TEST_DATA_SETS", "17"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With one worker in a command of its own, as under SLURM."""
    folder = tmp_path_factory.mktemp("cluster")
    flags = ("--workers=0", "--dashboard=0", "--worker-timeout=2", f"--state={folder / 'state'}")
    with (
        running_cluster(folder, *flags) as started,
        running(folder / "worker.log", "worker", started.address, "--device=cpu") as started.worker,
        jfmerge.connect(started.address) as started.service,
    ):
        started.state = flags[-1]
        until(started.service.workers)
        yield started


def worker_of(cluster):
    (worker,) = cluster.service.workers()
    return psutil.Process(worker["pid"])


def jobs_into(cluster, output):
    return [job for job in cluster.service.jobs() if job["output"].startswith(str(output))]


def five_broken(tree):
    whole = handmade.write_xds_ascii(put(tree / "cut_hkl" / "XDS_ASCII.HKL"), handmade.spots())
    put(whole, whole.read_bytes()[:-500])
    put(tree / "cut_nxs" / "partials.nxs", data_set(tree / "cut_nxs").read_bytes()[:9000])
    put(tree / "empty" / "XDS_ASCII.HKL")
    put(tree / "garbage" / "x.mtz", bytes(range(256)) * 9)
    handmade.write_refl(put(tree / "no_expt" / "x.refl"), handmade.dials_columns(handmade.spots()))
    return {"cut_hkl", "cut_nxs", "empty", "garbage", "no_expt"}


def test_two_overlapping_passes_do_each_data_set_once(cluster, tmp_path):
    tree, output, worker = tmp_path / "tree", tmp_path / "results", worker_of(cluster)
    good = {f"x{number:03}" for number in range(COUNT - 5)}
    for seed, name in enumerate(sorted(good)):
        data_set(tree / f"puck{seed // 16}" / name, seed)
    broken, start, memory, shown = five_broken(tree), time.monotonic(), {}, set()
    with ExitStack() as stack:
        flags = arguments(tree, output, "--scheduler", cluster.address)
        passes = [stack.enter_context(running(tmp_path / f"{n}.log", *flags)) for n in "ab"]
        while any(each.process.poll() is None for each in passes):
            done = sum(job["state"] == "ok" for job in jobs_into(cluster, output))
            memory[done] = worker.memory_info().rss / 2**20
            if (output / "datasets.csv").exists():
                shown.add(Counter(states(output).values())["ok"])
            time.sleep(0.1)
        printed = [each.process.stdout.read().count(": ok: ") for each in passes]
        messages = [line for each in passes for line in each.log.splitlines()]
        codes = [(each.process.returncode, 2 * bool(each.log)) for each in passes]
    seconds = time.monotonic() - start

    assert states(output) == dict.fromkeys(good, "ok") | dict.fromkeys(broken, "failed")
    assert sorted(line.split(": ")[1] for line in messages) == sorted(broken)
    assert all(code == expected for code, expected in codes)
    assert sum(printed) == len(good) and min(printed) > 0
    assert all(len(jobs_begun(output / name)) == 1 for name in good)
    assert len({(output / name / "merged.mtz").read_bytes() for name in good}) == len(good)
    assert set(Counter(job["name"] for job in jobs_into(cluster, output)).values()) == {1}
    assert shown - {0, len(good)}, "the overview was not written during the passes"
    assert f"5 failed, {len(good)} ok" in (output / "index.html").read_text(encoding="utf-8")
    assert run_pass(tree, output, scheduler=cluster.address) == (0, {})

    # The first jobs load the kernels.
    later = {done: size for done, size in memory.items() if done >= len(good) // 3}
    # Each of the worker's threads also takes its heap once, in whichever job it first merges.
    growth = np.median(np.diff(list(later.values())) / np.diff(list(later)))
    print(f"{seconds:.1f} s, {printed} by each pass, {growth:.3f} MiB a job; MiB after so many:")
    print({done: round(size, 1) for done, size in memory.items()})
    assert growth * len(good) < 30


def test_the_jobs_of_a_killed_pass_are_taken_up(cluster, tmp_path):
    tree, output = tmp_path / "tree", tmp_path / "results"
    names = ["a", "b", "c", "caf%E9"]
    for name in (*names[:3], os.fsdecode(b"caf\xe9")):
        data_set(tree / name)
    environment = {"JFMERGE_SCHEDULER": cluster.address}
    with running(tmp_path / "log", *arguments(tree, output), **environment) as first:
        until(lambda: len(jobs_into(cluster, output)) >= 3)
        first.process.kill()
        first.process.wait()
    assert "running" in states(output).values()
    assert run_pass(tree, output, scheduler=cluster.address)[0] == 0
    assert states(output) == dict.fromkeys(names, "ok")
    assert sorted(job["name"] for job in jobs_into(cluster, output)) == names


def test_a_cluster_that_is_down_is_one_message_and_costs_no_try(tmp_path):
    tree, output = tmp_path / "tree", tmp_path / "results"
    for name in "ab":
        data_set(tree / name)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        finished = command(tree, output, "--scheduler", address)
        (message,) = finished.stderr.splitlines()
        assert (finished.returncode, finished.stdout, address in message) == (3, "", True)
        rows = table(output).values()
        assert {(row["state"], row["failures"]) for row in rows} == {("pending", "0")}
        assert run_pass(tree, output, retries=0) == (0, {"a": "ok", "b": "ok"})
        assert run_pass(tree, output, scheduler=address) == (0, {})


@pytest.mark.slow
def test_a_batch_outlives_its_workers_and_then_its_scheduler(cluster, tmp_path):
    """The last on this cluster. At a wall time, a worker and its nanny are killed together."""
    tree, output, names = tmp_path / "tree", tmp_path / "results", "abcdef"
    for name in names:
        data_set(tree / name)

    def end_the_worker(row):
        if cluster.worker.process.poll() is None:
            cluster.worker.stop(signal.SIGKILL, group=True)

    def unfinished():
        left = {name: row for name, row in table(output).items() if row["state"] != "ok"}
        assert {(row["state"], row["failures"]) for row in left.values()} == {("pending", "0")}
        return left

    settings = {"scheduler": cluster.address, "retries": 0}
    report = new_pass(tree, output, end_the_worker, **settings).run(False)
    assert report.exit_code == 3 and "worker" in str(report.error)
    left = unfinished()
    assert all("worker" in row["error"] for row in left.values())

    # With no worker the next pass waits, and then the scheduler's own wall time comes.
    flags = arguments(tree, output, "--scheduler", cluster.address, "--json")
    known = len(jobs_into(cluster, output))
    with running(tmp_path / "log", *flags) as second:
        until(lambda: len(jobs_into(cluster, output)) == known + len(left))
        submitted = {job["id"] for job in jobs_into(cluster, output)}
        cluster.stop(signal.SIGKILL, group=True)
        assert second.process.wait(60) == 3
        (message,) = second.log.splitlines()
        printed = json.load(second.process.stdout)
        assert (printed["ended"], f"jfmerge: {printed['error']}") == ([], message)
    assert unfinished().keys() == left.keys()

    # The restarted cluster has the same jobs, and the next pass submits none of them again.
    with (
        running_cluster(tmp_path, "--device=cpu", "--dashboard=0", cluster.state) as again,
        jfmerge.connect(again.address) as again.service,
    ):
        ended = run_pass(tree, output, scheduler=again.address, retries=0)
        assert ended == (0, dict.fromkeys(left, "ok"))
        assert {job["id"] for job in jobs_into(again, output)} == submitted
    assert states(output) == dict.fromkeys(names, "ok")
    assert {row["job"] for row in table(output).values()} <= submitted

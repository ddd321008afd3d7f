"""Blocks are rebuilt from the store when the worker that held them dies."""

import os
import signal

import pytest
from numpy.testing import assert_array_equal

import jfmerge
from jfmerge.cluster import remote_blocks
from jfmerge.cluster.connection import connect
from jfmerge.cluster.executor import InProcess
from jfmerge.cluster.on_cluster import OnCluster
from jfmerge.cluster.placement import Placement
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.stages import StageClock
from jfmerge.store.reading import Store


@pytest.mark.parametrize("stage", ["frame_scales", "error_model"])
def test_a_killed_worker_changes_no_bit(partials, tmp_path, stage):
    store = Store.open(jfmerge.ingest(partials, tmp_path / "store"))
    options = ReductionOptions(block_rows=store.rows // 3)
    expected = InProcess("cpu").reduce(store, options, StageClock(), False).merged
    with connect(Placement(device="cpu", workers=2)) as client:
        victim = min(client.run(os.getpid).values())

        def kill_at(now):
            if now == stage:
                os.kill(victim, signal.SIGKILL)

        found = OnCluster(client, "cpu").reduce(store, options, StageClock(kill_at), False).merged
        assert victim not in client.run(os.getpid).values()
    assert_array_equal(found.intensity, expected.intensity)
    assert_array_equal(found.sigma, expected.sigma)


def test_a_job_whose_last_worker_leaves_fails_instead_of_waiting(partials, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_blocks, "WORKER_SECONDS", 2)
    store = Store.open(jfmerge.ingest(partials, tmp_path / "store"))
    with connect(Placement(device="cpu", workers=1)) as client:
        executor = OnCluster(client, "cpu")
        client.retire_workers(list(client.nthreads()))
        client.cluster.scale(0)
        with pytest.raises(jfmerge.ResourceError, match="workers are gone"):
            executor.reduce(store, ReductionOptions(), StageClock(), False)

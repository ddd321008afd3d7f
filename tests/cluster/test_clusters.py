"""Real Dask clusters on this machine's loopback interface."""

import os
import signal

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

import jfmerge
from jfmerge import InputError
from jfmerge.cluster.client import gather_checked
from jfmerge.cluster.local_workers import LOOPBACK, local_cluster
from jfmerge.errors import LostWorkerError, ResourceError
from jfmerge.pipeline.simulated_files import write_partials
from jfmerge.store.observations import Store
from tests.cluster.hooks import plain_cluster
from tests.helpers import assert_agree, assert_identical, merge, output_of, read_summary
from tests.simulation.sweeps import small

BLOCKS = 3


@pytest.fixture(scope="module")
def sweep():
    """With every kind of error, and long events that cross the boundaries of any blocks."""
    return small(ice_rings=2.0, dead_frames=((115, 125),), weak_frames={240: 0.4}).reflections


@pytest.fixture(scope="module")
def in_blocks(sweep):
    return {"block_rows": len(sweep) // BLOCKS + 1}


@pytest.fixture(scope="module")
def here(sweep, in_blocks, tmp_path_factory):
    return merge(sweep, tmp_path_factory.mktemp("here"), **in_blocks)


@pytest.fixture(scope="module")
def scheduler():
    """The address of someone's cluster, whose two workers see no GPU."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    with plain_cluster(2, env=hidden) as cluster:
        yield cluster.scheduler_address


def listening():
    """The addresses on which this process and its children listen."""
    found = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        if process.status() != psutil.STATUS_ZOMBIE:
            sockets = process.net_connections("tcp")
            found |= {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    return found


def test_a_local_cluster_listens_on_loopback_alone_and_only_while_it_runs(device):
    before = listening()
    with local_cluster(device.name, 1):
        opened = listening() - before
    # At least the scheduler, the nanny and the worker.
    assert len(opened) >= 3
    assert {address.ip for address in opened} == {"127.0.0.1"}
    assert not listening() & opened


def test_a_local_cluster_leaves_this_process_its_threads_and_ctrl_c(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("JFMERGE_THREADS", "37")
    with local_cluster("cpu", 1) as client:
        assert list(client.run(os.getenv, "JFMERGE_THREADS").values()) == ["37"]
        assert list(client.run(os.getenv, "OMP_NUM_THREADS").values()) == ["1"]
        assert "OMP_NUM_THREADS" not in os.environ
        # Blocked since before the worker's first import, where it would print a traceback.
        (blocked,) = client.run(signal.pthread_sigmask, signal.SIG_BLOCK, []).values()
        assert signal.SIGINT in blocked - signal.pthread_sigmask(signal.SIG_BLOCK, [])
        client.restart()
    assert "OMP_NUM_THREADS" not in os.environ


def test_a_local_cluster_that_cannot_start_names_the_cause(device, tmp_path):
    (tmp_path / "file").touch()
    with (
        dask.config.set({"temporary-directory": str(tmp_path / "file" / "scratch")}),
        pytest.raises(ResourceError, match=r"the workers did not start: .*file/scratch"),
        local_cluster(device.name, 1),
    ):
        pass


def test_tasks_that_the_cluster_drops_during_a_wait_count_as_a_loss():
    with (
        LocalCluster(n_workers=0, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        # The check comes just before each wait.
        future = client.submit(abs, 1)
        with pytest.raises(LostWorkerError, match="lost a part of the job") as loss:
            gather_checked(client, [future], future.cancel)
    assert "\n" not in str(loss.value)


def test_local_workers_give_the_bits_of_this_process(sweep, in_blocks, here, tmp_path):
    there = merge(sweep, tmp_path / "there", workers=2, **in_blocks)
    assert there.summary["blocks"] == BLOCKS
    assert "on 2 Dask workers" in there.summary["hardware"]
    assert_identical(here, there)
    for name in ("merged.mtz", "unmerged.mtz"):
        assert (here.output / name).read_bytes() == (there.output / name).read_bytes()


@pytest.mark.parametrize("seed", [0, 1])
def test_one_block_and_many_agree(device, seed):
    reflections = small(seed=seed).reflections
    whole = merge(reflections, device=device)
    for blocks in (2, 7):
        split = merge(reflections, device=device, block_rows=len(reflections) // blocks + 1)
        assert (whole.summary["blocks"], split.summary["blocks"]) == (1, blocks)
        assert_agree(whole, split)


def test_a_job_repeats_bit_for_bit(device, sweep):
    assert_identical(merge(sweep, device=device), merge(sweep, device=device))


def test_the_cpu_and_the_gpu_agree(gpu, sweep):
    assert_agree(merge(sweep), merge(sweep, device=gpu))


def test_a_dask_cuda_worker_gives_the_bits_of_this_process(gpu, gpu_scheduler, sweep, in_blocks):
    for options in ({}, in_blocks):
        there = merge(sweep, device=gpu, scheduler=gpu_scheduler, **options)
        assert "on 1 Dask worker" in there.summary["hardware"]
        assert_identical(merge(sweep, device=gpu, **options), there)


def test_arrays_go_to_an_existing_scheduler(scheduler, sweep, in_blocks, here):
    there = merge(sweep, scheduler=scheduler, **in_blocks)
    assert "on 2 Dask workers" in there.summary["hardware"]
    assert_identical(here, there)


def test_a_single_block_runs_on_a_cluster_with_every_stage_timed(scheduler, partials, tmp_path):
    here = merge(partials, tmp_path / "here")
    there = merge(partials, tmp_path / "there", scheduler=scheduler)
    assert there.summary["blocks"] == 1
    assert there.summary["seconds"].keys() == here.summary["seconds"].keys()
    assert_identical(here, there)


def test_exports_get_the_scaled_fulls_from_another_task(scheduler, partials, tmp_path):
    here = merge(partials, tmp_path / "here", d_min=5, export="shelx")
    there = merge(partials, tmp_path / "there", d_min=5, export="shelx", scheduler=scheduler)
    for name in ("unmerged.mtz", "shelx.hkl"):
        assert (here.output / name).read_bytes() == (there.output / name).read_bytes()


def test_a_file_rewritten_in_place_gives_a_new_result(scheduler, partials, tmp_path):
    path, other = tmp_path / "input", write_partials(small(d_min=4.0, frames=60), tmp_path)
    for source in (partials, other):
        path.write_bytes(source.read_bytes())
        assert_identical(merge(source), merge(path, tmp_path / "out", scheduler=scheduler))


def test_bad_input_on_a_worker_is_an_input_error_here(scheduler, partials, tmp_path):
    cut = tmp_path / "cut.nxs"
    cut.write_bytes(partials.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.nxs"):
        merge(cut, tmp_path / "out", scheduler=scheduler)


def test_several_files_are_ingested_by_the_workers(scheduler, data, tmp_path):
    files = [data / "reflections" / name for name in ("brap_peak.mtz", "simulated_partials.nxs")]
    here = jfmerge.ingest(files, tmp_path / "here")
    there = jfmerge.ingest(files, tmp_path / "there", scheduler=scheduler)
    assert Store.open(here).digest == Store.open(there).digest


def test_the_workers_decide_the_automatic_device(scheduler, partials):
    assert jfmerge.run(partials, scheduler=scheduler).summary["device"] == "cpu"


def test_workers_and_a_scheduler_exclude_each_other(scheduler, partials):
    with pytest.raises(InputError, match="not both"):
        merge(partials, scheduler=scheduler, workers=1)


def test_a_job_without_workers_imports_neither_distributed_nor_scipy(partials, tmp_path):
    program = (
        "import sys, jfmerge; jfmerge.run(*sys.argv[1:], block_rows=9000, device='cpu');"
        "print(*sys.modules)"
    )
    modules = output_of("-c", program, partials, tmp_path).split()
    assert read_summary(tmp_path)["blocks"] > 1
    assert "llvmlite" in modules
    assert not {"distributed", "scipy"} & set(modules)

"""Another program on the card, and a card that fails. These take the card from any other test."""

import os

import pytest

import jfmerge
from jfmerge.cluster.network import client_of
from tests.cluster.commands import running_cluster, until
from tests.compute.holders import other_process, program_filling_the_card
from tests.helpers import assert_identical, merge
from tests.simulation.sweeps import small

pytestmark = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the whole card")


@pytest.fixture
def cluster(gpu, tmp_path, request):
    options = getattr(request, "param", ())
    with (
        running_cluster(tmp_path, "--device=gpu", *options) as ours,
        jfmerge.connect(ours.address) as client,
    ):
        yield client


def gpu_workers(cluster):
    """Their pids by address. A large card has two."""
    found = until(lambda: [each for each in cluster.workers() if each["device"] == "gpu"])
    return {each["address"]: each["pid"] for each in found}


def waits_for_memory(job):
    reason = job.status()["waiting"] or ""
    return "needs" in reason and reason


@pytest.mark.parametrize("cluster", [[], ["--workers=1"]], indirect=True)
def test_a_job_waits_for_the_card_and_fails_as_busy_if_it_stays_taken(gpu, cluster, tmp_path):
    sweep = small(d_min=1.7, frames=720).reflections
    usual = merge(sweep, device=gpu)
    assert_identical(usual, cluster.submit(sweep).result())
    gpu.memory.release()
    with client_of(cluster.address) as client:
        client.run(lambda: gpu.memory.release(), workers=list(gpu_workers(cluster)))
    with program_filling_the_card():
        with pytest.raises(jfmerge.ResourceError, match=r"^busy: .* another program"):
            cluster.submit(sweep, tmp_path / "busy", busy_timeout=2).result()
        job = cluster.submit(sweep, tmp_path / "patient")
        assert "another program" in until(lambda: waits_for_memory(job))
    assert_identical(usual, job.result())
    assert "waiting: prepare_block needs" in job.logs()
    assert_identical(usual, cluster.submit(sweep).result())


PROBE_TWICE = """
from jfmerge.compute.hardware import probe_gpu
problem = probe_gpu()
assert problem.may_pass and not problem.needs_restart, problem
print("ready", flush=True)
sys.stdin.readline()
problem = probe_gpu()
assert problem is None or problem.needs_restart, problem
"""


def test_a_full_card_gives_no_context_until_it_is_freed(gpu):
    with program_filling_the_card() as filler, other_process(PROBE_TWICE) as prober:
        filler.kill()
        filler.wait()
        until(lambda: gpu.memory.free() > 2 << 30)
        print(file=prober.stdin, flush=True)
        assert prober.stdout.readline() == "ready\n"


def fault_in_the_next_job():
    """On the worker: a kernel traps in the middle of a step, once in this process's life."""
    import cupy

    from jfmerge.compute.gpu import Gpu

    def trap(*_):
        cupy.RawKernel('extern "C" __global__ void f() { __trap(); }', "f")((1,), (1,), ())
        cupy.cuda.Device().synchronize()

    Gpu.grams = trap


@pytest.mark.parametrize("cluster", [["--workers=1"]], indirect=True)
def test_a_lost_context_restarts_the_worker_and_the_job_goes_on(gpu, cluster, partials, tmp_path):
    before = gpu_workers(cluster)
    with client_of(cluster.address) as client:
        client.run(fault_in_the_next_job, workers=list(before))
    job = cluster.submit(partials, tmp_path / "out")
    assert_identical(merge(partials, device=gpu), job.result())
    assert job.status()["attempts"] == 2
    assert "the GPU failed in normal_matrices" in job.logs()
    assert set(gpu_workers(cluster).values()).isdisjoint(before.values())


def test_a_worker_on_a_full_card_backs_off_and_takes_jobs_once_it_is_free(gpu, partials, tmp_path):
    with (
        program_filling_the_card() as filler,
        running_cluster(tmp_path, "--device=gpu", "--worker-timeout=120") as ours,
        jfmerge.connect(ours.address) as cluster,
    ):
        assert until(
            lambda: [each["problem"] for each in cluster.workers() if each["device"] == "gpu"]
        )[0]
        job = cluster.submit(partials, tmp_path / "out")
        until(lambda: ours.log.count("takes no jobs, and tries again") > 1)
        assert "task: merge" not in job.logs()
        filler.kill()
        assert job.result().summary["device"] == "gpu"

import gc
import os
from pathlib import Path

import pytest

from jfmerge.compute.hardware import get_device, gpu_problem
from tests.browser import _chromium, browser  # noqa: F401

pytest.register_assert_rewrite("tests.helpers", "tests.cli.refusals", "tests.cli.demo")

SHARED_DATA = Path(
    os.environ.get("JFMERGE_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data"
)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
# The longest tests, which spend much of their time waiting for other processes.
FIRST = (
    "tests/cluster/",
    "tests/test_manual.py",
    "tests/batch/test_on_a_cluster.py",
    "tests/monitoring/",
)


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_home_folder(tmp_path_factory):
    """Every `jfmerge cluster` that a test starts inherits this. With a ledger of its own, a test
    that waits for memory holds up no test in another process.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("JFMERGE_LEDGER", str(tmp_path_factory.mktemp("ledger")))
        yield


def pytest_collection_modifyitems(items):
    # One process then takes these in turn while the others compute, and none is left for the end.
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


def pytest_collection_finish():
    # Thousands of collected tests would be scanned again by every full garbage collection.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        pytest.skip(problem)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """Runs a test on each device."""
    return get_device(request.param)


@pytest.fixture(params=[GPU])
def gpu(request):
    """Runs a test on the GPU alone."""
    return get_device(request.param)


@pytest.fixture(scope="module")
def gpu_scheduler():
    """The address of a cluster with one dask-cuda worker, for tests that also take `gpu`."""
    from jfmerge.cluster.local_workers import local_cluster

    with local_cluster("gpu", 1) as client:
        yield client.scheduler.address


@pytest.fixture(scope="session")
def data():
    """The folder of public example files, which is not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the public example files are not at {SHARED_DATA}; set JFMERGE_TEST_DATA")
    return SHARED_DATA.resolve()


@pytest.fixture(scope="session")
def partials(tmp_path_factory):
    """A small simulated sweep as a NeXus file."""
    from jfmerge.pipeline.simulated_files import write_partials
    from tests.simulation.sweeps import small

    return write_partials(small(d_min=3.0, frames=180), tmp_path_factory.mktemp("input"))

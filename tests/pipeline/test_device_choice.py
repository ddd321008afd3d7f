import pytest

import jfmerge
from jfmerge.api import run_only_job
from jfmerge.pipeline import attempt, device_choice
from jfmerge.pipeline.request import make_request


class GpuWasStarted(Exception):
    pass


@pytest.fixture
def _with_a_driver(monkeypatch):
    def start(choice):
        raise GpuWasStarted

    monkeypatch.setattr(device_choice, "has_driver", lambda: True)
    monkeypatch.setattr(attempt, "started_device", start)


@pytest.mark.usefixtures("_with_a_driver")
def test_a_command_starts_no_gpu_for_a_small_merge(partials, tmp_path):
    assert run_only_job(make_request(partials, tmp_path, {})).summary["device"] == "cpu"


@pytest.mark.usefixtures("_with_a_driver")
def test_a_command_starts_the_gpu_for_enough_rows(partials, monkeypatch):
    monkeypatch.setattr(device_choice, "_PARTIALS_IN_A_START", 100)
    monkeypatch.setattr(device_choice, "_BYTES_PER_PARTIAL", 1e9)
    with pytest.raises(GpuWasStarted):
        run_only_job(make_request(partials, None, {}))


@pytest.mark.usefixtures("_with_a_driver")
def test_a_program_starts_the_gpu_since_more_jobs_may_follow(partials):
    with pytest.raises(GpuWasStarted):
        jfmerge.run(partials)

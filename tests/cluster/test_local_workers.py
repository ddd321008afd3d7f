"""The workers that a machine with GPUs gets. NVML is a stand-in, so no card is needed."""

import logging
import os
import sys
from types import SimpleNamespace

import pytest

import jfmerge
from jfmerge import ResourceError
from jfmerge.cluster import local_workers
from jfmerge.cluster.local_workers import WorkerPlan, nanny_arguments, plan_workers
from jfmerge.cluster.scheduler_plugin import JobSchedulerPlugin
from jfmerge.cluster.worker_options import BESIDE_GPU, WorkerOptions
from jfmerge.cluster.worker_registry import WorkerRegistry
from jfmerge.compute import hardware, nvidia
from tests.cluster.hooks import plain_cluster

# Slices by their place on the card. The last card is in MIG mode, but has not been sliced.
SLICED = {"GPU-a": {0: "MIG-1", 3: "MIG-2"}, "GPU-b": None, "GPU-c": {0: "MIG-3"}, "GPU-d": {}}


class Nvml:
    """A handle is the device's UUID. Only the first card is near a core that this process has."""

    class NVMLError(Exception):
        pass

    NVML_COMPUTEMODE_DEFAULT = 0

    def __init__(self, cards):
        self.cards = cards
        self.parents = {each: card for card, own in cards.items() for each in (own or {}).values()}

    def found(self, value):
        if not value:
            raise self.NVMLError
        return value

    def nvmlInit(self):
        pass

    nvmlShutdown = nvmlInit

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.found(dict(enumerate(self.cards)).get(index))

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.found(uuid in self.cards | self.parents and uuid)

    def nvmlDeviceGetUUID(self, handle):
        return handle

    def nvmlDeviceGetMigMode(self, card):
        return [int(self.found(self.cards[card] is not None))] * 2

    def nvmlDeviceGetMemoryInfo(self, card):
        return SimpleNamespace(total=(16 if "small" in card else 80) << 30)

    def nvmlDeviceGetComputeMode(self, card):
        return 3 if "exclusive" in card else self.NVML_COMPUTEMODE_DEFAULT

    def nvmlDeviceGetMaxMigDeviceCount(self, card):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, card, index):
        return self.found(self.cards[card].get(index))

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle):
        return self.parents[handle]

    def nvmlDeviceGetCpuAffinity(self, card, words):
        return ([0b110, 0b1] if card == "GPU-a" else [0b1000, 0])[:words]


def test_each_slice_gets_a_worker_with_cpu_workers_beside_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", Nvml(SLICED))
    monkeypatch.setattr(hardware, "_cuda_device_count", lambda: 1)
    monkeypatch.setattr(local_workers, "find_spec", bool)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 64})
    for name in ("CUDA_VISIBLE_DEVICES", "JFMERGE_THREADS", "JFMERGE_JOBS"):
        monkeypatch.delenv(name, raising=False)
    plan = plan_workers("gpu", 3, None, WorkerOptions(cores=24))
    workers = nanny_arguments(plan, {"preload": []})
    bound = [[plugin.cores for plugin in each["plugins"]] for each in workers[:3]]
    assert bound == [[{1, 64}], [{1, 64}], []]
    assert len({each["name"] for each in workers}) == 7
    names = ("CUDA_VISIBLE_DEVICES", "JFMERGE_THREADS", "JFMERGE_JOBS")
    found = [
        (*map(each["env"].get, names), each["nthreads"], each["resources"]) for each in workers
    ]
    assert found[:3] == [(name, "8", "2", 3, {"GPU": 1}) for name in ("MIG-1", "MIG-2", "GPU-b")]
    assert found[3:] == [("", "8", "2", 3, {BESIDE_GPU: 1})] * 4
    assert plan_workers("gpu", None, 0, WorkerOptions()).cpu_workers == 0
    with pytest.raises(ResourceError, match="there are 5 workers for 4"):
        plan_workers("gpu", 5, None, WorkerOptions())


def test_a_large_card_gets_two_workers_of_which_one_takes_a_job_s_blocks(monkeypatch):
    cards = dict.fromkeys(["GPU-large", "GPU-small", "GPU-exclusive"]) | {"GPU-a": {0: "MIG-1"}}
    monkeypatch.setitem(sys.modules, "pynvml", Nvml(cards))
    for name in ("JFMERGE_MEMORY_LIMIT", "JFMERGE_JOBS"):
        monkeypatch.delenv(name, raising=False)

    def plan(gpus=("GPU-large", "GPU-small", "GPU-exclusive", "MIG-1"), cores=48, **options):
        return WorkerPlan(gpus, 0, WorkerOptions(cores=cores, **options)).with_pairs()

    assert plan().paired == ["GPU-large"]
    for alone in (plan(cores=47), plan(memory_limit="9GiB"), plan(jobs_per_worker=1), plan(["0"])):
        assert not alone.paired
    started = {each["name"]: each for each in nanny_arguments(plan(), {"preload": []})}
    names = list(started)
    assert [started[name]["env"]["CUDA_VISIBLE_DEVICES"] for name in names[::4]] == [
        "GPU-large"
    ] * 2
    workers = {name: SimpleNamespace(resources=each["resources"]) for name, each in started.items()}
    registry = WorkerRegistry(SimpleNamespace(workers=workers), 0)
    assert registry.one_for_each_card(names) == names[:4]
    assert registry.one_for_each_card(names[::-1]) == names[:0:-1]
    monkeypatch.setitem(sys.modules, "pynvml", Nvml({"GPU-large": None}))
    assert plan(["0"]).paired == ["0"]
    monkeypatch.setenv("JFMERGE_MEMORY_LIMIT", "9GiB")
    assert not plan(["0"]).paired


def test_cpu_workers_do_not_stand_in_for_the_gpu_workers_beside_them(partials, tmp_path):
    with plain_cluster(1, resources={BESIDE_GPU: 1}) as local:
        local.scheduler.add_plugin(JobSchedulerPlugin(local.scheduler, 0.5))
        with jfmerge.connect(local.scheduler_address) as cluster:
            assert cluster.workers()
            record = cluster.submit(partials, tmp_path).wait()
    assert "no worker of the cluster can use a GPU" in record["error"]


def test_the_cpu_workers_beside_gpu_workers_go_by_the_cores():
    expected = {(1, 1): 0, (2, 1): 1, (4, 1): 2, (12, 1): 3, (128, 1): 4, (128, 8): 8, (8, 7): 4}
    found = {(c, g): WorkerOptions(cores=c).cpu_workers_beside(g) for c, g in expected}
    assert found == expected


@pytest.mark.parametrize(("vendor", "level"), [("0x10de", "WARNING"), ("0x1002", "INFO")])
def test_a_card_that_fails_is_not_passed_over_in_silence(
    tmp_path, monkeypatch, caplog, vendor, level
):
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.setattr(nvidia, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(local_workers, "gpu_problem", lambda: "CUDA finds no card")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with caplog.at_level(logging.INFO, "jfmerge.cluster"):
        assert plan_workers("auto", None, None, WorkerOptions()).cpu_workers == 1
    (record,) = caplog.records
    assert (record.levelname, "CUDA finds no card" in record.message) == (level, True)

"""The controller with real memory, threads and processes. The same bodies run on both devices."""

import gc
import os
import pickle
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from math import inf

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jfmerge.compute.admission import AdmittedBlocks, runner
from jfmerge.compute.blocks import declares
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.compute.controller import Controller, existing_controllers
from jfmerge.errors import BusyError, CancelledError, OutOfMemoryError, TooLargeError
from tests.cluster.commands import until
from tests.compute.holders import other_process, process_promised_everything, running_step

MIB = 1 << 20


@pytest.fixture
def controller(device, tmp_path, monkeypatch):
    """With 32 MiB to hand out, and a ledger that no other test's processes write to."""
    monkeypatch.setenv("JFMERGE_LEDGER", str(tmp_path))
    gc.collect()
    for other in existing_controllers().values():
        other.evict_idle()
    own = Controller(device, Limits(memory_limit=32 * MIB, busy_timeout=60))
    yield own
    own.close()


def blocks_of(controller, items, job="job", **terms):
    return AdmittedBlocks(runner(controller, Claimant(job, **terms)), items)


@declares(lambda _, __, size: size)
def ramp(start, device, size):
    return {"values": device.xp.arange(start, start + size // 8, dtype=np.int64), "start": start}


@declares(lambda block: block["values"].nbytes)
def with_double(block):
    return block | {"double": 2 * block["values"]}


@declares(lambda block: 0)
def last_values(block):
    return [int(block[name][-1]) for name in ("values", "double") if name in block]


@declares(lambda _, size, __: size)
def call(item, size, action):
    return action(item)


def waiting(controller):
    return [(each["job"], each["waits_for"]) for each in controller.status()["waiting"]]


@pytest.mark.parametrize(
    ("size", "limit", "bound"),
    [
        (33 * MIB, None, "the worker's memory limit, 32.0 MiB"),
        (9 * MIB, 8 * MIB, "the job's memory limit, 8.00 MiB"),
    ],
)
def test_a_step_that_can_never_fit_is_refused_before_it_runs(controller, size, limit, bound):
    ran = []
    blocks = blocks_of(controller, [0], limits=Limits(memory_limit=limit))
    with pytest.raises(TooLargeError, match=rf"^too large: call needs .*{bound} \(.* of .* free\)"):
        blocks.collect(call, size, ran.append)
    assert ran == []
    assert blocks.collect(call, MIB, str) == ["0"]


def test_without_a_limit_the_device_is_the_bound(controller, device):
    controller.limits = Limits()
    with pytest.raises(TooLargeError, match=f"all the {device.memory.kind}"):
        blocks_of(controller, [0]).map(ramp, device, device.memory.total + 8)


def test_a_step_must_declare_its_memory(controller):
    with pytest.raises(TypeError, match="does not declare"):
        blocks_of(controller, [0]).collect(lambda block: block)


def test_more_blocks_than_fit_stream_through_unchanged(controller, device):
    size, held = 4 * MIB, []
    blocks = blocks_of(controller, range(12)).map(ramp, device, size).map(with_double)
    for _ in range(2):
        last = [[n + size // 8 - 1, 2 * (n + size // 8 - 1)] for n in range(12)]
        assert blocks.collect(last_values) == last
        held += blocks.collect(call, 0, lambda _: controller.status()["resident"])
    assert 16 * MIB <= min(held) <= max(held) <= 32 * MIB
    del blocks
    assert controller.status()["resident"] == 0


def test_an_array_that_two_blocks_share_counts_once(controller, device):
    first = blocks_of(controller, [0]).map(ramp, device, 4 * MIB)
    second = first.map(with_double)
    assert controller.status()["resident"] == 8 * MIB
    del second
    assert controller.status()["resident"] == 4 * MIB


def test_a_block_travels_to_another_process_whether_evicted_or_not(controller, device):
    (block,) = blocks_of(controller, [5]).map(ramp, device, MIB).each().values
    for _ in range(2):
        arrived = blocks_of(controller, [pickle.loads(pickle.dumps(block))])
        (values,) = arrived.collect(call, 0, lambda own: device.download(own["values"]))
        assert_array_equal(values, np.arange(5, 5 + MIB // 8))
        controller.evict_idle()


def test_a_job_s_own_limit_evicts_no_other_job_s_blocks(controller, device):
    (other,) = blocks_of(controller, [0], "other").map(ramp, device, 8 * MIB).each().values
    limited = blocks_of(controller, range(6), limits=Limits(memory_limit=8 * MIB))
    blocks = limited.map(ramp, device, 2 * MIB)
    assert len(blocks.collect(last_values)) == 6
    assert other.buffers[0].array is not None
    assert controller.status()["resident"] <= 16 * MIB


def test_steps_wait_in_the_order_of_their_arrival(controller):
    order = []
    with ThreadPoolExecutor(2) as threads, running_step(controller, 20 * MIB):
        large = blocks_of(controller, ["large"], "large")
        threads.submit(large.collect, call, 30 * MIB, order.append)
        until(lambda: waiting(controller))
        # There is room for this one, but it must not starve the other.
        threads.submit(blocks_of(controller, ["small"], "small").collect, call, 0, order.append)
        until(lambda: len(waiting(controller)) == 2)
        assert waiting(controller) == [
            ("large", "job holder"),
            ("small", "job large, which came first"),
        ]
        assert order == []
    assert order == ["large", "small"]


def test_a_wait_ends_as_busy_and_the_next_step_runs(controller):
    crowded = []
    blocks = blocks_of(controller, [1], limits=Limits(busy_timeout=0.2), on_crowded=crowded.append)
    message = r"^busy: call needs 21.5 MiB .* of .* free\) .* job holder .*--busy-timeout"
    with running_step(controller, 20 * MIB):
        with pytest.raises(BusyError, match=message):
            blocks.collect(call, 20 * MIB, str)
        assert blocks.collect(call, MIB, str) == ["1"]
    assert (controller.status()["reserved"], waiting(controller), crowded) == (0, [], [])


def test_a_waiting_step_can_be_cancelled(controller):
    told = []

    def check():
        if told:
            raise CancelledError

    blocks = blocks_of(controller, [0], check=check, on_wait=told.append)
    with running_step(controller, 20 * MIB), pytest.raises(CancelledError):
        blocks.collect(call, 20 * MIB, str)
    assert "job holder" in told[0]
    assert told[1:] == [None]


def test_jobs_whose_blocks_each_fill_the_memory_do_not_deadlock(controller, device):
    together = threading.Barrier(3)

    def job(name):
        blocks = blocks_of(controller, range(4), name).map(ramp, device, 7 * MIB)
        together.wait(60)
        return [blocks.map(with_double).collect(last_values) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(job, "abc")
    assert first[0][0] == [7 * MIB // 8 - 1, 7 * MIB // 4 - 2]
    assert others == [first, first]


def failing(device, times):
    """An action whose first calls ask for more than any machine has."""
    calls = []

    def action(item):
        calls.append(item)
        device.empty(1 << 50 if len(calls) <= times else 1, np.uint8)
        return len(calls)

    return action, calls


def test_a_failed_allocation_is_tried_once_more_with_nothing_beside_it(controller, device):
    resident = blocks_of(controller, [0], "other").map(ramp, device, MIB)
    action, calls = failing(device, 1)
    with ThreadPoolExecutor(1) as thread:
        with running_step(controller, MIB):
            retried = thread.submit(blocks_of(controller, [0]).collect, call, 0, action)
            until(lambda: waiting(controller))
            assert (len(calls), controller.status()["resident"]) == (1, 0)
        assert retried.result() == [2]
    assert resident.collect(last_values) == [[MIB // 8 - 1]]


@pytest.mark.parametrize("failures", [1, 2])
def test_with_nothing_running_there_is_still_one_retry_and_no_more(controller, device, failures):
    action, calls = failing(device, failures)
    blocks = blocks_of(controller, [0])
    with ExitStack() as stack:
        if failures == 2:
            stack.enter_context(pytest.raises(OutOfMemoryError, match=r"^out of memory: .* free"))
        blocks.collect(call, 0, action)
    assert len(calls) == 2
    assert blocks.map(ramp, device, MIB).collect(last_values) == [[MIB // 8 - 1]]


def test_other_errors_are_not_retried(controller):
    with pytest.raises(ZeroDivisionError):
        blocks_of(controller, [0]).collect(call, 0, lambda zero: 1 / zero)
    assert controller.status()["reserved"] == 0


@pytest.fixture
def short_expiry(monkeypatch):
    monkeypatch.setattr("jfmerge.compute.ledger.EXPIRY_SECONDS", 1.0)


def test_a_promise_lasts_while_its_process_runs(controller, device, short_expiry, monkeypatch):
    blocks, crowded = blocks_of(controller, [7]), []
    impatient = blocks_of(controller, [7], limits=Limits(busy_timeout=0), on_crowded=crowded.append)
    with ThreadPoolExecutor(1) as thread:
        with process_promised_everything(device) as holder:
            named = rf"another jfmerge process \(pid {holder.pid}, python[\d.]*"
            # Its one step outlasts the expiry.
            time.sleep(1.2)
            with pytest.raises(BusyError, match=rf"{named}\) for 0 s"):
                impatient.collect(call, MIB, str)
            assert (crowded, controller.status()["room"]) == ([5 * MIB // 2], 0)

            suspend(holder)
            with pytest.raises(BusyError, match=rf"{named}, stopped\)"), monkeypatch.context() as m:
                m.setattr("jfmerge.compute.ledger.EXPIRY_SECONDS", 600)
                impatient.collect(call, MIB, str)
            # The second try of a failed allocation waits until nobody has a promise.
            assert blocks.collect(call, 0, failing(device, 1)[0]) == [2]
            assert controller.status()["room"] == 32 * MIB

            holder.send_signal(signal.SIGCONT)
            until(lambda: controller.status()["room"] == 0)
            step = thread.submit(blocks.collect, call, MIB, str)
            assert re.match(named, until(lambda: waiting(controller))[0][1])
        assert step.result(60) == ["7"]


def suspend(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


class MovedError(MemoryError):
    """It looks like a failed allocation, and must not be taken for one."""


def test_steps_hear_that_other_programs_crowd_them_and_can_leave(controller, device, monkeypatch):
    heard, error = [], MovedError()

    def leave(peak):
        raise error

    with ThreadPoolExecutor(1) as thread, monkeypatch.context() as full:
        full.setattr(device.memory, "free", lambda: 0)
        assert controller.status()["room"] < 8 * MIB
        first = blocks_of(controller, [1], "first", on_crowded=heard.append)
        step = thread.submit(first.collect, call, 8 * MIB, str)
        until(lambda: len(heard) >= 2)
        with pytest.raises(MovedError) as raised:
            blocks_of(controller, [2], "second", on_crowded=leave).collect(call, 0, str)
        assert raised.value is error
        ((job, cause),) = waiting(controller)
        assert (job, cause[:15]) == ("first", "another program")
    assert step.result() == ["1"]
    assert set(heard) == {19 * MIB // 2}
    assert (controller.status()["reserved"], waiting(controller)) == (0, [])


def test_room_counts_what_this_process_s_own_jobs_hold(controller, device, monkeypatch):
    blocks = blocks_of(controller, [0]).map(ramp, device, 8 * MIB)
    monkeypatch.setattr(device.memory, "free", lambda: MIB)
    assert 9 * MIB <= controller.status()["room"] < 16 * MIB
    del blocks


def test_the_process_that_takes_most_of_the_memory_is_named(controller, device, monkeypatch):
    use = device.memory.use_by_process
    with other_process("") as program:
        # The card does not list this program, which has no context; `test_hardware` asks it.
        assert device.name == "gpu" or use()[program.pid] > MIB
        monkeypatch.setattr(device.memory, "free", lambda: 0)
        monkeypatch.setattr(device.memory, "use_by_process", lambda: use() | {program.pid: 1 << 50})
        with pytest.raises(
            BusyError, match=rf"another program \(the largest is pid {program.pid},"
        ):
            blocks_of(controller, [0], limits=Limits(busy_timeout=0)).collect(call, 0, str)


HOLD_THE_LEDGER = """
from jfmerge.compute.ledger import Ledger
from jfmerge.compute.hardware import get_device
held = Ledger(get_device(sys.argv[1]).memory.identity).locked()
held.__enter__()
"""


def test_a_process_that_is_suspended_in_the_ledger_holds_up_nobody(controller, device):
    with other_process(HOLD_THE_LEDGER, device.name):
        assert blocks_of(controller, range(3)).collect(call, MIB, str) == ["0", "1", "2"]


WANT_EVERYTHING = """
import threading
from jfmerge.compute.claims import Claimant
from jfmerge.compute.controller import Request, controller_of
controller = controller_of(sys.argv[1])
request = Request(Claimant("other"), "everything", (), controller.memory.total)
threading.Thread(target=controller.admitted(request).__enter__).start()
"""


def test_a_process_that_waits_goes_first_unless_it_is_suspended(controller, device, short_expiry):
    blocks = blocks_of(controller, [0], limits=Limits(busy_timeout=0.2)).map(ramp, device, MIB)
    with other_process(WANT_EVERYTHING, device.name) as other:
        until(lambda: controller.status()["evicted"] >= MIB and not controller.status()["resident"])
        with pytest.raises(BusyError, match=rf"another jfmerge process \(pid {other.pid},"):
            blocks.collect(last_values)
        suspend(other)
        assert blocks_of(controller, blocks.each().values).collect(last_values) == [[MIB // 8 - 1]]


WAIT_FOR_A_TURN = """
import threading
from jfmerge.compute.claims import Claimant
from jfmerge.compute.controller import Request, controller_of
waits = threading.Event()
request = Request(Claimant("next", on_wait=lambda _: waits.set()), "little", (), 1)
threading.Thread(target=controller_of(sys.argv[1]).admitted(request).__enter__).start()
waits.wait()
"""


def test_a_process_that_only_waits_for_its_turn_holds_up_nobody(controller, device):
    def waiting_processes():
        return [line.pid for line in controller._ledger.others() if line.waiting_since < inf]

    with other_process(WANT_EVERYTHING, device.name) as first:
        until(waiting_processes)
        with other_process(WAIT_FOR_A_TURN, device.name):
            assert waiting_processes() == [first.pid]

"""Blocks that actors hold on two workers, driven by a task as a stage would drive them."""

import numpy as np
import pytest
from distributed import get_worker

from jfmerge import InputError
from jfmerge.cluster import block_actor, remote_blocks
from jfmerge.cluster.block_actor import BlockActor
from jfmerge.cluster.remote_blocks import WorkerExecutor
from jfmerge.cluster.worker_plugin import this_worker
from jfmerge.compute.blocks import declares
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.compute.controller import controller_of
from tests.cluster.commands import MOST_SECONDS, until
from tests.cluster.hooks import hooked_cluster

SIZE = 1000
small = declares(lambda *_: 1 << 16)


@small
def filled(number, offset):
    return np.full(SIZE, number + offset[0])


@small
def parts(block, count):
    return [block * 10 + part for part in range(count)]


@small
def added(blocks):
    return sum(blocks)


@small
def first_of(block, other=(0,)):
    return float(block[0] + other[0])


@small
def refusing(block):
    if block[0] == 1:
        raise InputError("not this one")
    return block


def resident():
    return controller_of("cpu").status()["resident"]


@pytest.fixture(scope="module")
def client():
    with hooked_cluster(2) as (_, client):
        yield client


def driven(client, work, memory_limit=None):
    """What `work` returns for five blocks, and the lines that it logged."""

    def stage():
        lines, claimant = [], Claimant("job", Limits(memory_limit=memory_limit))
        executor = WorkerExecutor(this_worker(), claimant, "cpu", 2, 0, lines.append)
        try:
            return work(executor.blocks(range(5))), lines
        finally:
            executor.close()

    return client.submit(stage, pure=False).result(MOST_SECONDS)


def test_blocks_are_shuffled_gathered_and_shared(client):
    def work(numbers):
        offset = np.ones(1)
        blocks = numbers.map(filled, offset)
        offset[0] = np.nan
        shuffled = blocks.map(parts, 5).shuffle().map(added)
        table = blocks.gathered().map(added)
        return shuffled.collect(first_of), blocks.collect(first_of, table.for_all(5))

    assert driven(client, work) == (([150, 155, 160, 165, 170], [16, 17, 18, 19, 20]), [])


def test_blocks_are_shared_out_evenly_and_freed_when_dropped(client):
    until(lambda: not any(client.run(resident).values()))

    def work(numbers):
        blocks = numbers.map(filled, [0.0]).map(parts, 2).map(added)
        blocks.collect(first_of)
        return sorted(get_worker().client.run(resident).values())

    assert driven(client, work)[0] == [2 * 8 * SIZE, 3 * 8 * SIZE]
    until(lambda: not any(client.run(resident).values()) and not any(client.has_what().values()))


def test_an_error_reaches_the_stage_while_another_worker_waits_for_the_block(client):
    def work(numbers):
        blocks = numbers.map(filled, [0.0])
        with pytest.raises(InputError, match="not this one"):
            blocks.map(refusing).gathered().map(added).collect(first_of)
        return "refused"

    assert driven(client, work) == ("refused", [])


def hang_up_once(dask_worker):
    """Has a worker close its connections instead of taking the next block that is sent to it."""
    usual = BlockActor.receive

    async def receive(*_):
        BlockActor.receive = usual
        for connection, operation in list(dask_worker._comms.items()):
            if operation == "actor_execute":
                connection.abort()

    BlockActor.receive = receive


def test_blocks_are_made_again_if_a_connection_between_workers_breaks(client):
    def work(numbers):
        own = get_worker()
        other = {*own.client.nthreads()} - {own.address}
        own.client.run(hang_up_once, workers=list(other))
        blocks = numbers.map(filled, [1.0])
        return blocks.collect(first_of, blocks.for_all(5))

    found, (line,) = driven(client, work)
    assert found == [2, 3, 4, 5, 6]
    assert "making the blocks again: lost contact" in line


def test_blocks_are_made_again_from_a_pruned_history(client):
    def work(numbers):
        blocks = numbers.map(filled, [1.0]).map(parts, 1).map(added)
        for offset in range(remote_blocks._EVENTS_BEFORE_PRUNING // 3):
            numbers.map(filled, [offset])
        blocks.collect(first_of)
        kept = len(blocks._driver._history)
        blocks._driver.dismiss_actors()
        return kept, blocks.collect(first_of)

    # Three maps, and the drops of two of them.
    assert driven(client, work) == ((3 + 2 * 5, [10, 20, 30, 40, 50]), [])


LARGE = 2 << 20


@declares(lambda *_: LARGE)
def large(number):
    return np.full(LARGE // 8, float(number))


def watch_arrivals():
    """Has a worker send blocks one by one, and note its resident bytes after each arrival."""
    usual = BlockActor.receive, block_actor._MOST_BYTES_SENT, block_actor._BYTES_BETWEEN_LOOKS
    seen = [0]

    async def receive(self, block):
        await usual[0](self, block)
        seen.append(resident())

    def end():
        BlockActor.receive, block_actor._MOST_BYTES_SENT, block_actor._BYTES_BETWEEN_LOOKS = usual
        return max(seen)

    BlockActor.receive, receive.end = receive, end
    block_actor._MOST_BYTES_SENT = block_actor._BYTES_BETWEEN_LOOKS = 0


def test_blocks_that_arrive_are_counted_and_evicted(client):
    limit = 3 * LARGE

    def work(numbers):
        made = [numbers.map(large) for _ in range(4)]
        lists = [blocks.gathered() for blocks in made]
        # Eight blocks come to the first worker, and no step uses them.
        return len(lists), made[3].collect(first_of)

    until(lambda: not any(client.run(resident).values()))
    client.run(watch_arrivals)
    try:
        assert driven(client, work, limit) == ((4, [0, 1, 2, 3, 4]), [])
    finally:
        most = max(client.run(lambda: BlockActor.receive.end()).values())
    assert 0 < most <= limit

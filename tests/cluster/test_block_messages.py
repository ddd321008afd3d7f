"""What the messages between a stage and its actors do to arrays."""

import pickle

import numpy as np
import pytest

from jfmerge.cluster.block_messages import Message


def sent(message):
    """The value at the other end, where buffers lie at odd addresses, and their bytes."""
    buffers = []
    rest = pickle.dumps(message, 5, buffer_callback=buffers.append)
    odd = [memoryview(bytearray(1) + each.raw())[1:] for each in buffers]
    return pickle.loads(rest, buffers=odd).value(), len(rest) + sum(map(len, odd))


@pytest.mark.parametrize("frames", [(0, 0), (0, 100), (9000, 9100), (17_900, 18_000), (0, 18_000)])
def test_sums_by_frame_arrive_aligned_and_without_sending_their_zeros(frames):
    sums = np.zeros((18_000, 6))
    own = sums[slice(*frames)]
    own[:] = np.random.default_rng(0).normal(size=own.shape)
    own[-1:] = -0.0
    (found, small), size = sent(Message((sums.T, np.arange(3)), trim=True))
    assert found.T.tobytes() == sums.tobytes() and small.tolist() == [0, 1, 2]
    assert found.flags.aligned and found.flags.writeable and found.flags.f_contiguous
    assert size < own.nbytes + 1000


def test_a_large_array_is_not_copied():
    array = np.arange(100_000.0)
    assert np.shares_memory(Message(array).value(), array)

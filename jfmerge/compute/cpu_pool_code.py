"""The compiled half of `cpu_pool`: how threads wait for a launch and share out its tasks.

A thread reads the description of a launch only after it has claimed a task. The caller waits for
the claimed tasks alone, so a thread that gets no core holds nobody up.
"""

from typing import Any

from numba import int32, int64, types

from jfmerge.compute.cpu_compiler import inlined
from jfmerge.compute.cpu_intrinsics import atomic, loop_fails, pause, words_at

# Places in the pool's words. The first two are semaphores, and what changes often lies far apart.
_WAKING, _FINISHED, _UNCLAIMED, _UNFINISHED, _UNWOKEN, _LOOP = range(0, 96, 16)
_TASKS, _THREADS, _WORDS, _FAILED = range(_LOOP + 1, _LOOP + 5)

# A round of waiting takes about a microsecond, and waking a thread that sleeps about fifty.
_PAUSES_IN_A_ROUND = 32
_HELPER_ROUNDS, _CALLER_ROUNDS = 256, 96
# A system call, unlike a pause, slows down the other hardware thread of the core.
_ROUNDS_PER_YIELD = 8
_WOKEN_BY_EACH = 3

_add, _swap = atomic("add"), atomic("xchg")
_post, _take, _try_to_take = (
    types.ExternalFunction(name, int32(int64)) for name in ("sem_post", "sem_wait", "sem_trywait")
)
_yield_core = types.ExternalFunction("sched_yield", int32())


def enter(pool: int, loop: int, tasks: int, threads: int, words: int) -> None:
    """Runs a launch on this many threads. Without a loop, it helps with launches for ever."""
    while loop == 0:
        _wait(pool + 8 * _WAKING, _HELPER_ROUNDS, True)
        _work(pool)
    failed = False
    if threads == 1:
        for task in range(tasks):
            failed |= loop_fails(loop, task, tasks, words)
    else:
        state = words_at(pool)
        state[_LOOP], state[_TASKS], state[_THREADS], state[_WORDS] = loop, tasks, threads, words
        state[_UNFINISHED], state[_UNWOKEN], state[_FAILED] = tasks, threads - 1, 0
        _swap(state, _UNCLAIMED, tasks)
        _work(pool)
        # On a busy machine, to yield would be to lose the core for milliseconds.
        _wait(pool + 8 * _FINISHED, _CALLER_ROUNDS, False)
        failed = state[_FAILED] > 0
    if failed:
        raise RuntimeError


@inlined
def _work(pool: int) -> None:
    """Runs tasks until none is left. The thread that ends the last one tells the caller."""
    state, done = words_at(pool), 0
    left = _add(state, _UNCLAIMED, -1)
    while left > 0:
        if done == 0 and left > 1:
            _wake_others(pool, state)
        tasks = state[_TASKS]
        task = _spread(tasks - left, tasks, state[_THREADS])
        if loop_fails(state[_LOOP], task, tasks, state[_WORDS]):
            _add(state, _FAILED, 1)
        done, left = done + 1, _add(state, _UNCLAIMED, -1)
    if done > 0 and _add(state, _UNFINISHED, -done) == done:
        _post(pool + 8 * _FINISHED)


@inlined
def _wake_others(pool: int, state: Any) -> None:
    """Each thread wakes a few, so a short launch does not pay for waking all."""
    for _ in range(_WOKEN_BY_EACH):
        if _add(state, _UNWOKEN, -1) > 0:
            _post(pool + 8 * _WAKING)


@inlined
def _spread(turn: int, tasks: int, threads: int) -> int:
    """Keeps tasks that run together far apart, or their threads would fault on the same pages."""
    each = tasks // threads
    return turn % threads * each + turn // threads if turn < each * threads else turn


@inlined
def _wait(semaphore: int, rounds: int, yields: bool) -> None:
    for turn in range(rounds):
        if _try_to_take(semaphore) == 0:
            return
        for _pauses in range(_PAUSES_IN_A_ROUND):
            pause()
        if yields and turn % _ROUNDS_PER_YIELD == 0:
            _yield_core()
    # A signal interrupts the wait.
    while _take(semaphore) != 0:
        pass

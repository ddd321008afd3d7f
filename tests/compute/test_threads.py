from concurrent.futures import ThreadPoolExecutor
from threading import Event

from threadpoolctl import threadpool_info, threadpool_limits

from jfmerge.compute.threads import in_threads, serial_blas
from tests.helpers import output_of

JOB = """
import hashlib
import jfmerge
from jfmerge.simulation.presets import PRESETS
from jfmerge.simulation.simulate import simulate

result = jfmerge.run(simulate(PRESETS["demo"]).reflections, device="cpu")
print(result.summary["hardware"])
print(hashlib.sha256(result.merged.intensity.tobytes() + result.merged.sigma.tobytes()).hexdigest())
"""


def test_the_number_of_threads_changes_no_bit_of_a_job():
    one, three = (
        output_of("-c", JOB, JFMERGE_THREADS=count, OPENBLAS_NUM_THREADS=count).splitlines()
        for count in "13"
    )
    assert "1 thread" in one[0]
    assert "3 threads" in three[0]
    assert one[1] == three[1]


def blas_threads(*_):
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_blas_is_serial_whichever_thread_comes_first_or_leaves_first():
    entered, left = Event(), Event()

    def job():
        with serial_blas():
            at_first = blas_threads()
            entered.set()
            left.wait()
            return at_first, blas_threads()

    # The caller's own limit makes its thread the one that threadpoolctl listens to.
    with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as pool:
        alone = pool.submit(serial_blas()(blas_threads)).result()
        with serial_blas():
            beside = pool.submit(job)
            entered.wait()
        left.set()
        assert [alone, *beside.result(), *in_threads(blas_threads, "ab")] == [{1}] * 5
        assert blas_threads() == {3}

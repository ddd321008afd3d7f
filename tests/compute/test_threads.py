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

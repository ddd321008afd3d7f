"""What crosses between host and card in a whole job, counted on the stand-in for a GPU."""

import json
from pathlib import Path

import pytest

from tests.helpers import output_of

JOBS = """
import json
from jfmerge.compute.blocks import array_bytes
from jfmerge.pipeline.attempt import run_here
from jfmerge.pipeline.request import make_request
from tests import stand_in_gpu
from tests.simulation.sweeps import small

stand_in_gpu.install()
sweep = {"space_group": "P 21 21 21", "cell": (60, 80, 100, 90, 90, 90)}
found = []
for d_min in (2.6, 1.9):
    data = small(**sweep, d_min=d_min, frames=120, oscillation=1.0).reflections
    for blocks in (1, 2):
        stand_in_gpu.tally.clear()
        stand_in_gpu.downloads.clear()
        # `jfmerge.run` would also bring down the scaled fulls.
        options = {"device": "gpu", "block_rows": len(data) // blocks + 1}
        result = run_here(make_request(data, None, options), lambda record: None)
        sizes = {"input": array_bytes(data.rows), "merged": array_bytes(result.merged)}
        # Each size counts once, since the fits can take a round more or less.
        sizes["down"] = sum(set(stand_in_gpu.downloads))
        found.append({**stand_in_gpu.tally, **sizes, "unique": len(result.merged.hkl)})
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def jobs():
    return json.loads(output_of("-c", JOBS, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("blocks", [1, 2])
def test_only_the_input_goes_up_and_only_the_merged_arrays_come_down(jobs, blocks):
    small, large = jobs[blocks - 1 :: 2]
    more = {name: large[name] - small[name] for name in small}
    assert more["unique"] > 15_000
    # Neighbouring blocks both read the frames between them.
    assert more["bytes_up"] < 1.1 * more["input"]
    # Less than one more number for each reflection.
    assert more["down"] < more["merged"] + 4 * more["unique"]
    assert large["waits"] < 1.3 * small["waits"]

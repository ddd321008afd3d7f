"""dials.scale on the same files, where it is installed."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from jfmerge.errors import ResourceError
from jfmerge.formats.merged_mtz import MergedColumns, read_merged_intensities
from jfmerge.job.simulated_files import write_fulls
from jfmerge.simulation.result import Simulation


def has_dials() -> bool:
    return shutil.which("dials.scale") is not None


def dials_scale(simulation: Simulation) -> MergedColumns:
    """The simulation's summed fulls, merged with the default options."""
    with tempfile.TemporaryDirectory(prefix="jfmerge-bench-") as name:
        folder = Path(name)
        command = [
            "dials.scale",
            *map(str, write_fulls(simulation, folder)),
            "merged_mtz=merged.mtz",
            "html=None",
        ]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if finished.returncode != 0:
            last_line = (finished.stderr.strip() or "no message").splitlines()[-1]
            raise ResourceError(f"dials.scale failed: {last_line}")
        return read_merged_intensities(folder / "merged.mtz")

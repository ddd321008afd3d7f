"""A warm process that runs searches, of this checkout or another, and can be stopped in time."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from select import select
from tempfile import TemporaryDirectory
from typing import Any

from jfmerge.bench.search_cases import Case
from jfmerge.errors import InputError
from jfmerge.formats.exports.mtz import write_measured_mtz
from jfmerge.pipeline.simulated_files import write_search_model
from jfmerge.simulation.molecules import make_crystal, make_molecule, measure, turned


class SearchProcess:
    """It starts with its first job, and again after one that it did not survive."""

    def __init__(self, checkout: Path | None, threads: int, device: str | None) -> None:
        if checkout and not (checkout / "jfmerge" / "__init__.py").is_file():
            raise InputError(
                f"{checkout}: no checkout of jfmerge, as it has no jfmerge/__init__.py"
            )
        root = (checkout or Path(__file__).parents[2]).resolve()
        path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        self._environment = {"JFMERGE_THREADS": str(threads), **os.environ, "PYTHONPATH": path}
        self._options = {"device": device} if device else {}
        self._process: subprocess.Popen[str] | None = None

    def search(
        self, case: Case, output: Path, space_group: str | None, seconds: float
    ) -> dict[str, Any]:
        """Returns the worker's answer, or the verdict `timed out` or `failed`."""
        if self._process is None:
            self._start()
        return self._ask(case, output, {"space_group": space_group} if space_group else {}, seconds)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("search_worker.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment, text=True
        )
        # An easy job loads the kernels, which would otherwise count against the first case.
        with TemporaryDirectory(prefix="jfmerge-bench-") as name:
            molecule, data = make_molecule(40), Path(name, "data.mtz")
            write_measured_mtz(data, measure(make_crystal([molecule], "P 1 21 1", solvent=0.7)))
            case = Case("", data, [write_search_model(turned(molecule), Path(name))])
            found = self._ask(case, Path(name, "out"), {"copies": 1}, None)
        if found["verdict"] in ("refused", "failed"):
            raise InputError(f"the search cannot run: {found['reason']}")

    def _ask(
        self, case: Case, output: Path, options: dict[str, Any], seconds: float | None
    ) -> dict[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout
        job = {"data": case.data, "models": case.models, "output": output}
        with suppress(BrokenPipeError):
            line = json.dumps(job | {"options": self._options | options}, default=str)
            print(line, file=process.stdin, flush=True)
        if not select([process.stdout], [], [], seconds)[0]:
            self.stop()
            return {"verdict": "timed out", "seconds": seconds}
        if answer := process.stdout.readline():
            return json.loads(answer)
        self.stop()
        return {"verdict": "failed", "reason": f"its process ended with code {process.returncode}"}

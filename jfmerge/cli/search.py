"""`jfmerge mr`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jfmerge
from jfmerge.cli.job_options import model_flags, placement_flags
from jfmerge.cli.options import flag
from jfmerge.cli.signatures import takes


def _arguments(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Merged MTZ or mmCIF.")],
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="PDB or mmCIF; one for each component.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Folder for the results.")
    ],
    space_group: Annotated[
        str | None, flag("auto (the default) tries all that the absences allow.", "auto|input|NAME")
    ] = None,
    labels: Annotated[
        str | None, flag("The columns to use, such as F,SIGF. Default: by their types.", "NAME,...")
    ] = None,
    d_min: Annotated[float | None, flag("Leave out data beyond this, in Å.", "X")] = None,
    d_max: Annotated[float | None, flag("Low resolution limit in Å.", "X")] = None,
) -> None:
    pass


@takes(_arguments, model_flags, placement_flags, without=("model",))
def mr(data: Path, models: list[Path], output: Path, **options: Any) -> None:
    """Only place models in merged data, and write placed.pdb, placed.cif and phased.mtz."""
    result = jfmerge.place(data, models, output, progress=True, **options)
    print(result)
    print(f"Results are in {result.output}")

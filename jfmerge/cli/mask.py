"""`jfmerge mask`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jfmerge
from jfmerge.cli.job_options import frame_flags, placement_flags
from jfmerge.cli.signatures import takes


def _arguments(
    frames: Annotated[
        list[Path],
        typer.Argument(metavar="FRAMES...", help="Files, a folder, or a pattern with * or ####."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Folder for the results.")
    ],
) -> None:
    pass


@takes(_arguments, frame_flags, placement_flags)
def mask(frames: list[Path], output: Path, **options: Any) -> None:
    """Only find the beam stop's shadow: mask.h5, a picture, and forms for pyFAI and XDS."""
    result = jfmerge.mask(frames, output, progress=True, **options)
    print(result)
    print(f"Results are in {result.output}; look at mask.png")

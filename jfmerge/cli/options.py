"""Flags that several commands share. None leaves the choice to a job file or the default."""

from pathlib import Path
from typing import Annotated, Any

import typer


def flag(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help_text, metavar=metavar, show_default=False)


Device = Annotated[
    str | None, flag("auto (the default) takes the GPU where there is one.", "auto|cpu|gpu")
]
Workers = Annotated[int | None, flag("Start this many local Dask workers.", "N")]
Scheduler = Annotated[str | None, flag("Run on an existing Dask cluster.", "ADDRESS")]
BlockRows = Annotated[int | None, flag("Rows per block. Default 8388608.", "N")]
Polarisation = Annotated[
    float | None, flag("For INTEGRATE.HKL, as XDS's FRACTION_OF_POLARIZATION.", "X")
]
Tls = Annotated[
    Path | None, flag("The certificates of a TLS cluster. Default $JFMERGE_TLS.", "DIR")
]
MemoryLimit = Annotated[
    str | None, flag("The most memory that the job may take on each worker, such as 2GiB.", "SIZE")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

"""`jfmerge run` and `jfmerge ingest`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import jfmerge
from jfmerge.cli.options import BlockRows, Device, Polarisation, Scheduler, Workers, flag
from jfmerge.errors import InputError


def run(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Reflection files, a store, or a job's TOML file."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Folder for the results.")
    ] = None,
    space_group: Annotated[str | None, flag("Default: the input's.", "input|NAME")] = None,
    cell: Annotated[
        tuple[float, float, float, float, float, float] | None,
        flag("Overrides the input's cell.", "A B C AL BE GA"),
    ] = None,
    d_min: Annotated[str | None, flag("High resolution limit in Å. Default all.", "all|X")] = None,
    d_max: Annotated[float | None, flag("Low resolution limit in Å.", "X")] = None,
    intensity: Annotated[
        str | None, flag("Where a file has both kinds. auto blends them.", "auto|sum|profile")
    ] = None,
    exclude: Annotated[
        list[str] | None, flag("Frames to leave out; may be repeated.", "[SWEEP:]FIRST-LAST")
    ] = None,
    corrections: Annotated[
        str | None,
        flag(
            "Those that may be used, of frames, scale, decay, sweep_b, absorption, modules and "
            "detector. Default all.",
            "all|none|NAME,...",
        ),
    ] = None,
    ice_rings: Annotated[
        str | None, flag("Rings to keep out of the scaling. auto finds them.", "auto|all|none")
    ] = None,
    outlier_sigmas: Annotated[
        float | None, flag("Width of the outlier test. Default 6.", "X")
    ] = None,
    min_fraction: Annotated[
        float | None, flag("Drop events of which less was recorded. Default 0.7.", "X")
    ] = None,
    min_zeta: Annotated[float | None, flag("Drop events nearer the rotation axis.", "X")] = None,
    min_frame_correlation: Annotated[
        float | None, flag("Drop frames that correlate less with the rest.", "X")
    ] = None,
    max_cell_deviation: Annotated[
        float | None, flag("Drop frames whose cell strays by more than this fraction.", "X")
    ] = None,
    drop_poor: Annotated[
        bool | None, flag("Leave out erratic frames and parts that lower CC1/2. On by default.")
    ] = None,
    flux_from_background: Annotated[
        bool | None, flag("Take each frame's mean background as its flux.")
    ] = None,
    polarisation_fraction: Polarisation = None,
    device: Device = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    block_rows: BlockRows = None,
) -> None:
    """Scale and merge, and write merged.mtz, unmerged.mtz, summary.json and a log."""
    options = {name: value for name, value in locals().items() if name not in ("inputs", "output")}
    from jfmerge.job.job_file import is_job_file, read_job_file

    if output is None and not (is_job_file(inputs[0]) and read_job_file(inputs[0]).output):
        raise InputError("name a folder for the results with -o DIR")
    try:
        result = jfmerge.run(inputs, output, progress=True, **options)
    except KeyboardInterrupt:
        print("jfmerge: interrupted; earlier results are as they were", file=sys.stderr)
        raise
    print(result)
    print(f"Results are in {result.output}")


def ingest(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Reflection files.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="STORE", help="The new store.")],
    polarisation_fraction: Polarisation = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Only read reflection files into a store, which `run` takes as its input."""
    from jfmerge.store.reading import Store

    jfmerge.ingest(
        inputs,
        output,
        polarisation_fraction=polarisation_fraction,
        workers=workers,
        scheduler=scheduler,
    )
    store = Store.open(output)
    print(
        f"{output}: {store.rows} rows in {len(store.sweeps)} sweep{'s' * (len(store.sweeps) > 1)}"
    )
    for reason, count in store.dropped.items():
        print(f"Dropped: {count} {reason}")
    for notice in store.notices:
        print(f"Warning ({notice.code}): {notice.message}")

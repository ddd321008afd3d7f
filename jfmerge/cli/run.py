"""The commands that run one job and wait for it: `run`, `ingest`, `mask` and `mr`."""

import gc
from pathlib import Path
from typing import Annotated, Any

import jfmerge
from jfmerge.cli.commands import Argument, Option
from jfmerge.cli.options import (
    Polarisation,
    Scheduler,
    Tls,
    Workers,
    flag,
    frame_flags,
    merge_flags,
    model_flags,
    placement_flags,
    require_output,
    takes,
)


@takes(merge_flags, model_flags, frame_flags, placement_flags)
def run(inputs: list[Path], output: Path | None, **options: Any) -> None:
    """Scale and merge, and write merged.mtz, unmerged.mtz, summary.json and a log."""
    from jfmerge.api import run_only_job
    from jfmerge.compute.host_pool import POOL
    from jfmerge.pipeline.request import make_request

    # No collection need search what the imports have made.
    gc.freeze()
    POOL.serves_a_command = True
    require_output(inputs, output)
    result = run_only_job(make_request(inputs, output, options))
    print(result)
    print(f"Results are in {result.output}")


def ingest(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Reflection files.")],
    output: Annotated[Path, Option("--output", "-o", metavar="STORE", help="The new store.")],
    cell: Annotated[
        tuple[float, float, float, float, float, float] | None,
        flag("The unit cell, for Scalepack and SHELX files, which have none.", "A B C AL BE GA"),
    ] = None,
    space_group: Annotated[
        str | None, flag("For a SHELX file without instructions. Default P1.", "NAME")
    ] = None,
    polarisation_fraction: Polarisation = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
) -> None:
    """Read reflection files into a store, without merging. `run` takes a store as its input."""
    from jfmerge.store.observations import Store

    jfmerge.ingest(
        inputs,
        output,
        cell=cell,
        space_group=space_group,
        polarisation_fraction=polarisation_fraction,
        workers=workers,
        scheduler=scheduler,
        tls=tls,
    )
    store = Store.open(output)
    print(
        f"{output}: {store.rows} rows in {len(store.sweeps)} sweep{'s' * (len(store.sweeps) > 1)}"
    )
    for reason, count in store.dropped.items():
        print(f"Dropped: {count} {reason}")
    for notice in store.notices:
        print(f"Warning ({notice.code}): {notice.message}")


def _mask_arguments(
    frames: Annotated[
        list[Path],
        Argument(metavar="FRAMES...", help="Files, a folder, or a pattern with * or ####."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Folder for the results.")
    ],
) -> None:
    pass


@takes(_mask_arguments, frame_flags, placement_flags)
def mask(frames: list[Path], output: Path, **options: Any) -> None:
    """Find the beam stop's shadow, and write mask.h5, a picture, and masks for pyFAI and XDS."""
    result = jfmerge.mask(frames, output, progress=True, **options)
    print(result)
    print(f"Results are in {result.output}; look at mask.png")


def _mr_arguments(
    data: Annotated[Path, Argument(metavar="DATA", help="Merged MTZ or mmCIF.")],
    models: Annotated[
        list[Path], Argument(metavar="MODEL...", help="PDB or mmCIF; one for each component.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Folder for the results.")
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


@takes(_mr_arguments, model_flags, placement_flags, without=("model",))
def mr(data: Path, models: list[Path], output: Path, **options: Any) -> None:
    """Place models in merged data, and write placed.pdb, placed.cif and phased.mtz."""
    result = jfmerge.place(data, models, output, progress=True, **options)
    print(result)
    print(f"Results are in {result.output}")

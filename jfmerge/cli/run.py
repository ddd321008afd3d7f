"""The commands that run one job and wait for it: `run`, `ingest`, `mask`, `mr` and `refine`."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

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

# The most memory that is fetched before a job begins: in bytes, and as a share of what is free.
_MOST_AHEAD, _SHARE_AHEAD = 384 << 20, 1 / 16


@takes(merge_flags, model_flags, frame_flags, placement_flags)
def run(inputs: list[Path], output: Path | None, **options: Any) -> None:
    """Scale and merge, and write merged.mtz, unmerged.mtz, summary.json and a log."""
    from jfmerge.compute.host_pool import POOL

    # The imports keep only one core busy.
    with POOL.touching(_bytes_surely_needed(inputs, options)):
        from jfmerge.api import run_only_job
        from jfmerge.pipeline.request import make_request

    # No collection need search what the imports have made.
    gc.freeze()
    POOL.serves_a_command = True
    require_output(inputs, output)
    result = run_only_job(make_request(inputs, output, options))
    print(result)
    print(f"Results are in {result.output}")


def _bytes_surely_needed(inputs: list[Path], options: dict[str, Any]) -> int:
    """Returns less than a merge of the files will take, or 0 unless it runs here with room."""
    from jfmerge.compute.claims import Limits
    from jfmerge.compute.host_memory import HostMemory
    from jfmerge.compute.threads import thread_count

    is_plain = not any(map(options.get, ("workers", "scheduler", "memory_limit", "block_rows")))
    if is_plain and thread_count() > 1 and not Limits.of_this_process().memory_limit:
        with suppress(OSError, ValueError):
            # All of a NeXus file is read, but only some columns of other formats.
            size = sum(x.stat().st_size // (1 if x.suffix == ".nxs" else 2) for x in inputs or ())
            return min(size, _MOST_AHEAD, int(HostMemory().free() * _SHARE_AHEAD))
    return 0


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
    from jfmerge.report.text import notice_text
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
        print(notice_text(notice.code, notice.message))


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
        list[Path],
        Argument(metavar="MODEL...", help="PDB or mmCIF; by default one for each component."),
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
    reference: Annotated[
        list[Path] | None, flag("MTZ or mmCIF with a campaign's free flags.", "FILE")
    ] = None,
    export: Annotated[list[str] | None, flag("maps writes CCP4 maps.", "maps")] = None,
) -> None:
    pass


@takes(_mr_arguments, model_flags, placement_flags, without=("model",))
def mr(data: Path, models: list[Path], output: Path, **options: Any) -> None:
    """Place models in merged data by molecular replacement, and refine the solution."""
    _run_on_merged_data("mr", data, models, output, options)


@takes(_mr_arguments, model_flags, placement_flags, without=("model", "refine"))
def refine(data: Path, models: list[Path], output: Path, **options: Any) -> None:
    """Refine a model against merged data, and show what is bound."""
    _run_on_merged_data("refine", data, models, output, options)


def _run_on_merged_data(
    kind: Literal["mr", "refine"],
    data: Path,
    models: list[Path],
    output: Path,
    options: dict[str, Any],
) -> None:
    from jfmerge.api import run_only_job
    from jfmerge.pipeline.request import make_search_request

    gc.freeze()
    result = run_only_job(make_search_request(data, models, output, options, kind))
    print(result)
    print(f"Results are in {result.output}")

"""The arguments and flags of a job, which `run` and `submit` share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from jfmerge.cli.options import (
    BlockRows,
    Device,
    MemoryLimit,
    Polarisation,
    Scheduler,
    Tls,
    Workers,
    flag,
)
from jfmerge.errors import InputError


def takes_job_options(
    *, without: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For a command `(inputs, output, **options)`. Typer reads its flags from the signature."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        offered = inspect.signature(_job_options).parameters
        parameters = [parameter for name, parameter in offered.items() if name not in without]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def require_output(inputs: list[Path], output: Path | None) -> None:
    from jfmerge.job.job_file import is_job_file, read_job_file

    if output is None and not (is_job_file(inputs[0]) and read_job_file(inputs[0]).output):
        raise InputError("name a folder for the results with -o DIR")


def _job_options(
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
    tls: Tls = None,
    priority: Annotated[
        int | None, flag("On a cluster, jobs with a higher one go first. Default 0.", "N")
    ] = None,
    block_rows: BlockRows = None,
    memory_limit: MemoryLimit = None,
    busy_timeout: Annotated[
        float | None, flag("How long a step may wait for memory. Default 600.", "SECONDS")
    ] = None,
    resume: Annotated[
        bool | None, flag("Take the stages that an earlier run into DIR finished. On by default.")
    ] = None,
) -> None:
    pass

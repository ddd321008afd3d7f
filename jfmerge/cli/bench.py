"""`jfmerge bench`."""

import json
from typing import Annotated

import typer

from jfmerge.cli.options import BlockRows, Device, Scheduler, Workers


def bench(
    preset: Annotated[str, typer.Option(metavar="NAME", help="The simulated sweep.")] = "lysozyme",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change a setting of the simulation."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Warm runs.")] = 5,
    device: Device = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    block_rows: BlockRows = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time each stage on this hardware."""
    from jfmerge.bench.speed import measure_speed, speed_text
    from jfmerge.simulation.presets import preset_settings
    from jfmerge.simulation.simulate import simulate

    options = {
        "device": device,
        "workers": workers,
        "scheduler": scheduler,
        "block_rows": block_rows,
    }
    found = measure_speed(simulate(preset_settings(preset, changes or ())), repeats, options)
    print(json.dumps(found, indent=2) if as_json else speed_text(found))

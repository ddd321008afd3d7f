"""The TOML file that describes SLURM workers. Its text reaches a job script, so it is checked."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

from jfmerge.errors import InputError
from jfmerge.formats.toml_file import read_toml
from jfmerge.records.checks import in_file, nearest, parse_size

_SHORTEST_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    jobs: int = 1
    queue: str | None = None
    account: str | None = None
    walltime: str = "04:00:00"
    gpus: int = 1
    gpu_type: str | None = None
    cpus: int = 4
    memory: str = "16GiB"
    directives: tuple[str, ...] = ()
    prologue: str = ""
    logs: str = "."

    def __post_init__(self) -> None:
        for name, least in (("jobs", 1), ("gpus", 0), ("cpus", 1)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= 1000:
                raise InputError(f"{name} must be a whole number, {least} to 1000, not {value!r}")
        for name in ("queue", "account", "gpu_type"):
            if (value := getattr(self, name)) is not None and not _fits(r"\w[\w.,+@-]*", value):
                raise InputError(f"{name} must be a name of letters, digits and ._-, not {value!r}")
        if self.gpu_type and not self.gpus:
            raise InputError("gpu_type is given, but gpus is 0")
        if self.seconds < _SHORTEST_SECONDS:
            raise InputError(
                "walltime must be a minute or more, in quotes, such as "
                f'"04:00:00" or "2-00:00:00", not {self.walltime!r}'
            )
        # SLURM reads a bare number as megabytes, and jfmerge as bytes.
        if self.bytes < 2**28:
            raise InputError(f'memory must be 256MiB or more, such as "16GiB", not {self.memory!r}')
        if not isinstance(self.directives, tuple) or not all(
            _fits(r"-.+", each) and each.isprintable() for each in self.directives
        ):
            raise InputError('directives must be a list of one-line options: ["--qos=high"]')
        if not isinstance(self.prologue, str):
            raise InputError("prologue must be text: shell commands, one on each line")
        # sbatch gives these a meaning even between quotes.
        if not (_fits(r'[^"\\]+', self.logs) and self.logs.isprintable()):
            raise InputError(f'logs must be a path without ", \\ or line breaks, not {self.logs!r}')

    @property
    def seconds(self) -> int:
        """From SLURM's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S; 0 for anything else."""
        if not _fits(r"(\d{1,4}-)?\d{1,6}(:\d\d?){0,2}", self.walltime):
            return 0
        days, _, clock = self.walltime.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(map(int.__mul__, parts, units))

    @property
    def bytes(self) -> int:
        return parse_size("memory", self.memory)


def read_slurm_options(path: Path) -> SlurmOptions:
    values = read_toml(path)
    with in_file(path):
        known = [field.name for field in fields(SlurmOptions)]
        if unknown := sorted(values.keys() - known):
            raise InputError(
                f"{unknown[0]!r} is not one of {', '.join(known)}; "
                f"the nearest is {nearest(unknown[0], known)!r}"
            )
        if isinstance(values.get("directives"), list):
            values["directives"] = tuple(values["directives"])
        options = SlurmOptions(**values)
        return replace(options, logs=str(path.absolute().parent / options.logs))


def _fits(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None

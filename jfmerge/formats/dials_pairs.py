"""Which DIALS experiment list (.expt) belongs to which reflection table (.refl)."""

from collections.abc import Sequence
from pathlib import Path

from jfmerge.errors import InputError
from jfmerge.formats.file_content import file_like, plain_name


def pair_up(tables: Sequence[Path], models: Sequence[Path]) -> dict[Path, Path]:
    """The named .expt of each .refl that has one: by name where that fits, else in order."""
    by_stem = {_stem(model).absolute(): model for model in models}
    partner = {
        table: by_stem.pop(stem) for table in tables if (stem := _stem(table).absolute()) in by_stem
    }
    spare_tables = [table for table in tables if table not in partner]
    spare_models = [model for model in models if model not in partner.values()]
    if len(spare_tables) != len(spare_models):
        spare_tables = [table for table in spare_tables if not _beside(table, ".expt")]
    if len(spare_tables) == len(spare_models):
        partner.update(zip(spare_tables, spare_models, strict=True))
    elif spare_tables and spare_models:
        names = ", ".join(map(str, spare_tables + spare_models))
        raise InputError(f"{names}: cannot tell which .expt goes with which .refl; name one each")
    return partner


def complete_pair(table: Path | None, model: Path | None) -> tuple[Path, Path]:
    """(refl, expt), where the one that was not named is looked for beside the other."""
    found_table = table or (model and _beside(model, ".refl"))
    found_model = model or (table and _beside(table, ".expt"))
    if found_table and found_model:
        return found_table, found_model
    missing = ".expt" if table else ".refl"
    raise InputError(
        f"{table or model}: its {missing} file is needed too; name it, or put it beside this "
        "file under the same name"
    )


def _stem(path: Path) -> Path:
    return plain_name(path).with_suffix("")


def _beside(path: Path, suffix: str) -> Path | None:
    found = file_like(Path(f"{_stem(path)}{suffix}"))
    return None if found == path else found

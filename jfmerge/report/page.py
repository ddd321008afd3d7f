"""The HTML report of a result: its top, and the page or the fragment for Jupyter around it.

`sections.py` has its tables and plots. report.html needs no other file and no network. Its markup
is in templates/result.html and sections.html, and only zooming and copying need report.js.
"""

import hashlib
from base64 import b64encode
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from jfmerge.records.arrays import U8
from jfmerge.report.mask_picture import COLOURS
from jfmerge.report.notes import label_of, notes_of, warnings_of
from jfmerge.report.origin import Origin
from jfmerge.report.refinement import (
    verdict_of,
)
from jfmerge.report.sections import PlottedArrays as PlottedArrays
from jfmerge.report.sections import Section, merge_sections, search_sections
from jfmerge.report.space_groups import groups_text, possible_groups, space_group_text
from jfmerge.report.tables import (
    Figures,
)
from jfmerge.report.templating import render
from jfmerge.report.text import (
    data_text,
    radiation_text,
)
from jfmerge.report.verdicts import LOOKS
from jfmerge.scaling.outcome import Outcome

_MOST_GROUPS = 3
_MAX_IMAGE_SIDE = 700
_UNMASKED_GREY = 190


def plotted_arrays(outcome: Outcome) -> PlottedArrays:
    """Returns the parts of a merge's outcome that the report plots."""
    return PlottedArrays(
        outcome.frames, outcome.errors, outcome.limits, outcome.rejections, outcome.correlations
    )


def sections_html(
    summary: Figures,
    plotted: PlottedArrays,
    mask: U8 | None = None,
    mask_picture: bytes | None = None,
    blob_pictures: Sequence[str] = (),
) -> str:
    """Returns the tables and plots of a merge's page, which need none of the summary's last keys.

    `mask` has the shape (slow, fast). `mask_picture` is a PNG of the mask over the mean frame;
    without it the mask is shown alone.
    """
    image = None if mask is None else _mask_image(mask, mask_picture)
    return _rendered(merge_sections(summary, plotted, image, blob_pictures), is_page=True)


def write_report(path: Path, summary: Figures, sections: str, origin: Origin) -> None:
    """Writes the report.html of a merge, with its `sections_html`."""
    _write_page(path, _merge_values(summary, sections, origin), origin)


def write_search_report(
    path: Path, summary: Figures, blob_pictures: Sequence[str], origin: Origin
) -> None:
    """Writes the report.html of a job that begins with merged data."""
    sections = _rendered(search_sections(summary, blob_pictures), is_page=True)
    _write_page(path, _search_values(summary, sections, origin), origin)


def result_html(
    summary: Figures,
    plotted: PlottedArrays,
    blob_pictures: Sequence[str] = (),
    origin: Origin | None = None,
) -> str:
    """Returns the report of a merge as an HTML fragment, for Jupyter."""
    sections = _rendered(merge_sections(summary, plotted, None, blob_pictures))
    return render("result.html", **_merge_values(summary, sections, origin))


def search_html(
    summary: Figures, blob_pictures: Sequence[str] = (), origin: Origin | None = None
) -> str:
    """Returns the report of a job that begins with merged data as an HTML fragment."""
    sections = _rendered(search_sections(summary, blob_pictures))
    return render("result.html", **_search_values(summary, sections, origin))


def _rendered(sections: Iterable[Section], is_page: bool = False) -> str:
    return render("sections.html", sections=list(sections), is_page=is_page)


@cache
def _script() -> str:
    return (Path(__file__).with_name("templates") / "report.js").read_text("utf-8")


def _write_page(path: Path, values: Mapping[str, Any], origin: Origin) -> None:
    header, words = values["header"], ", ".join(word for _, word, _ in values["verdicts"])
    command = f"jfmerge {'run' if origin.kind == 'merge' else origin.kind}"
    title = f"{header['name']}: {words}; {header['title']}; {origin.date}; {command}"
    # The page lets no script run but this one.
    digest = b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    page = render("report.html", title=title, script_digest=digest, **values)
    # The page shows file names, which need not be UTF-8.
    path.write_text(page, "utf-8", "backslashreplace")


def _merge_values(summary: Figures, sections: str, origin: Origin | None) -> dict[str, Any]:
    """Returns the variables of result.html for a merge."""
    (first, *others), rows, verdict = summary["sweeps"], summary["rows"], summary["verdict"]
    name = f"{first['name'] or 'Arrays'}{' and more' * bool(others)}"
    if origin and origin.inputs[0] != "arrays":
        name = origin.name
        # The figures on the page, and merged.mtz, are those of the main form alone.
        main = [each["name"] for each in summary["sweeps"] if each.get("form", 1) == 1]
        if len(main) <= len(others) and (own := origin.of_sweeps(main)).inputs:
            name = f"{own.name} (main crystal form)"
    facts = radiation_text(summary)
    facts += [f"λ {summary['wavelength']:.5f} Å"] * bool(summary["wavelength"])
    facts += [f"ISa {isa:.1f}" for isa in [summary["error_model"]["isa"]] if isa is not None]
    verdicts = [(verdict["word"], verdict["word"], verdict["sentence"]), *_model_verdicts(summary)]
    done = f"{rows['merged']:,} of {rows['input']:,} rows merged"
    return {
        "header": _header(summary, name, facts, done),
        "verdicts": verdicts,
        "warnings": _warnings(summary, verdict["informs"]),
        "has_plots": True,
        "sections": sections,
        "origin": origin,
        "script": _script(),
    }


def _search_values(summary: Figures, sections: str, origin: Origin | None) -> dict[str, Any]:
    """Returns the variables of result.html for a job that begins with merged data."""
    is_refined = bool(summary.get("refinement"))
    done = f"{data_text(summary)}. {'Refined' if is_refined else 'Searched'}"
    return {
        "header": _header(summary, origin.name if origin else summary["data"]["name"], [], done),
        "verdicts": list(_model_verdicts(summary)),
        "warnings": _warnings(summary, ()),
        "has_plots": is_refined,
        "sections": sections,
        "origin": origin,
        "script": _script(),
    }


def _warnings(summary: Figures, informs: Collection[str]) -> list[tuple[str, str, str]]:
    """Returns the class, the label and the message of each warning, the harmful first, and then of
    each note.
    """
    warnings = sorted(warnings_of(summary), key=lambda each: each["code"] in informs)
    return [
        *(
            ("notice" + " informs" * (x["code"] in informs), label_of(x["code"]), x["message"])
            for x in warnings
        ),
        *(("notice note", label_of(x["code"]), x["message"]) for x in notes_of(summary)),
    ]


def _header(summary: Figures, name: str, facts: Sequence[str], done: str) -> dict[str, Any]:
    done += (
        f" by jfmerge {summary['jfmerge']} in {summary['seconds']['total']:.1f} s on "
        f"{summary['hardware']}."
    )
    if summary["resumed"]:
        done += f" Taken from an earlier run: {', '.join(summary['resumed']).replace('_', ' ')}."
    first, *others = possible_groups(summary)
    undecided = (
        f"The space group is undecided. The results are in {first}, but {groups_text(others)} "
        "would fit as well."
    )
    return {
        "name": name,
        "title": f"{space_group_text(summary, _MOST_GROUPS)} to {summary['d_min']:.2f} Å",
        "facts": ["cell " + " ".join(f"{value:.2f}" for value in summary["cell"]), *facts],
        "undecided": undecided if others else "",
        "job": done,
    }


def _model_verdicts(summary: Figures) -> Iterator[tuple[str, str, str]]:
    if search := summary.get("mr"):
        yield LOOKS["search"][search["verdict"]], search["verdict"], search["reason"]
    if refinement := summary.get("refinement"):
        yield LOOKS["fit"][refinement["fit"]], *verdict_of(summary)


def _mask_image(mask: U8, picture: bytes | None) -> str:
    """Returns a data URL of the picture, or else of the mask, reduced to fit the page."""
    from PIL import Image

    step, file = -(-max(mask.shape) // _MAX_IMAGE_SIDE), BytesIO()
    if picture is None:
        palette = np.full((256, 3), _UNMASKED_GREY, np.uint8)
        palette[list(COLOURS)] = list(COLOURS.values())
        image, kind = Image.fromarray(np.ascontiguousarray(mask[::step, ::step])), "png"
        image.putpalette(palette.tobytes())
    else:
        # Counting noise makes a PNG of the frames ten times as large as a JPEG.
        whole = Image.open(BytesIO(picture))
        image, kind = whole.reduce(-(-max(whole.size) // _MAX_IMAGE_SIDE)), "jpeg"
    image.save(file, kind, quality=80)
    return f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}"

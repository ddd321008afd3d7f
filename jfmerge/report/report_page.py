"""report.html: a result as one page, which needs no other file, no network and no script."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from jfmerge.records.arrays import U8
from jfmerge.reduction.outcome import Outcome
from jfmerge.report.findings import findings_of
from jfmerge.report.mask_picture import COLOURS
from jfmerge.report.result_html import result_html, search_html

_LONGEST_SIDE = 700
_CLEAR_GREY = 190
_OPENING = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}</title>
</head>
<body style="color-scheme: light dark; color: CanvasText; background: Canvas; max-width: 1280px;
 margin: 0 auto; padding: 16px 24px 40px">
"""


def write_report(
    path: Path,
    summary: Mapping[str, Any],
    outcome: Outcome,
    mask: U8 | None = None,
    mask_picture: bytes | None = None,
) -> None:
    """`mask_picture` is a PNG of the mask over the frames. Without it the mask is shown alone."""
    shadow = None if mask is None else _shadow_html(mask, mask_picture)
    title = f"{summary['sweeps'][0]['name']}: {summary['verdict']['word']}: jfmerge"
    _write_page(path, title, result_html(summary, findings_of(outcome), shadow))


def write_search_report(path: Path, summary: Mapping[str, Any]) -> None:
    title = f"{summary['data']['name']}: {summary['mr']['verdict']}: jfmerge"
    _write_page(path, title, search_html(summary))


def _write_page(path: Path, title: str, body: str) -> None:
    page = _OPENING.format(title=escape(title)) + body
    # A file's name need not be UTF-8.
    path.write_text(f"{page}\n</body>\n</html>\n", "utf-8", errors="backslashreplace")


def _shadow_html(mask: U8, picture: bytes | None) -> str:
    from PIL import Image

    step, file = -(-max(mask.shape) // _LONGEST_SIDE), BytesIO()
    if picture is None:
        palette = np.full((256, 3), _CLEAR_GREY, np.uint8)
        palette[list(COLOURS)] = list(COLOURS.values())
        image, kind = Image.fromarray(np.ascontiguousarray(mask[::step, ::step])), "png"
        image.putpalette(palette.tobytes())
    else:
        # Counting noise makes a PNG of the frames ten times as large.
        whole = Image.open(BytesIO(picture))
        image, kind = whole.reduce(-(-max(whole.size) // _LONGEST_SIDE)), "jpeg"
    image.save(file, kind, quality=80)
    return (
        '<div class="plot"><div class="title"><b>Shadow</b></div><img alt="The mask"'
        f' src="data:image/{kind};base64,{b64encode(file.getvalue()).decode()}">'
        '<div class="dim">Orange: shadow. Blue: partly transmitting.</div></div>'
    )

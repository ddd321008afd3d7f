"""Pictures of a blob in its density, as SVG: a mesh and the residues around it, from two sides."""

from collections import defaultdict
from html import escape

import numpy as np

from jfmerge.records.arrays import F32, F64, Mask
from jfmerge.records.blobs import Blob, View, residue_label
from jfmerge.records.search import Atoms

CAPTION = (
    "Each blob is seen from two sides. Green: unexplained density at 2.5 σ, with the model's "
    "waters left out; it is fainter outside the blob. Red: too much model, at −3 σ. "
    "Red dots are waters."
)

_POSITIVE, _NEGATIVE = 2.5, 3.0
# The size of one side's view, in units of the drawing, and the least number of Å across it.
_WIDTH, _HEIGHT, _LEAST_ACROSS = 720, 560, 19.0
_FONT = 24
# Only a style of its own outranks the rules of a page.
_TEXT = f'style="font:{_FONT}px sans-serif;fill:#222"'
_COLOURS = {6: "#8a8a8a", 7: "#3565e0", 8: "#e03030", 15: "#e08a1e", 16: "#c9b000"}
_OTHER = "#a050c8"
_LONGEST_BOND = 1.9
# In Å: the residues in front of this depth would hide the blob.
_FRONT = 2.5
_LABELS = 7


def blob_picture(blob: Blob) -> str:
    """Returns the two sides of a blob that has a view, as HTML with inline SVG."""
    view = blob.view
    assert view is not None
    extent = view.spacing * (np.array(view.density.shape) - 1)
    scale = min(_WIDTH / max(extent[0] + 3, _LEAST_ACROSS), _HEIGHT / (extent[1] + 1))
    own = _mesh(np.where(view.near, view.density, np.minimum(view.density, 0)), _POSITIVE, view)
    others = _mesh(np.where(view.near, np.minimum(view.density, 0), view.density), _POSITIVE, view)
    negative = _mesh(-view.difference, _NEGATIVE, view)
    sides, residue = [], view.atoms.residues()
    left, bottom = 16 - _WIDTH // 2, _HEIGHT // 2 - 16
    bar = f'<path d="M{left} {bottom}h{5 * scale:.0f}" stroke="#222" stroke-width="3"/>'
    bar += f'<text x="{left}" y="{bottom - 10}" {_TEXT}>5 Å</text>'
    label = escape(f"The density of a blob near {', '.join(blob.residues) or 'no residue'}")
    # A slight tilt keeps the mesh's planes from being seen edge on.
    for n, degrees in enumerate((12.0, 102.0)):
        turn = scale * _turn(degrees, 9.0)
        mesh, xyz = own @ turn, view.atoms.xyz @ turn
        depth = np.bincount(residue, xyz[:, 2]) / np.bincount(residue)
        in_front = depth[residue] > _FRONT * scale
        behind = mesh[:, :, 2].mean(axis=1) < 0
        drawing = [
            _lines(others @ turn, "#2ca02c", 1, 0.25),
            _lines(negative @ turn, "#e03030", 1, 0.4),
            _lines(mesh[behind], "#1a8a3a", 1.2, 0.45),
            _sticks(view.atoms, xyz, in_front),
            _lines(mesh[~behind], "#1a8a3a", 1.6, 1),
            _labels(view.atoms, xyz, ~in_front, mesh[::7, 0], blob.residues),
        ]
        box = f"{-_WIDTH // 2} {-_HEIGHT // 2} {_WIDTH} {_HEIGHT}"
        sides.append(
            f'<svg viewBox="{box}" role="img" aria-label="{label}" stroke-linecap="round">'
            f'<rect x="-50%" y="-50%" width="100%" height="100%" fill="#fff" stroke="#ccc"/>'
            f"{''.join(drawing)}{bar * (n == 0)}</svg>"
        )
    return f'<div class="sides">{"".join(sides)}</div>'


def _turn(about_x: float, about_y: float) -> F64:
    """Returns the matrix that takes row vectors to the page, whose y points down."""
    (cx, cy), (sx, sy) = (f(np.radians([about_x, about_y])) for f in (np.cos, np.sin))
    first = np.array([[1, 0, 0], [0, cx, sx], [0, -sx, cx]])
    return first @ np.array([[cy, 0, -sy], [0, 1, 0], [sy, 0, cy]]) * [1, -1, 1]


def _mesh(values: F32, level: float, view: View) -> F64:
    """Returns the (segments, 2, 3) contours in Å on all the planes of the grid."""
    corners = np.array([[0, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]])
    segments = []
    for axis in range(3):
        over = np.moveaxis(values, (axis, (axis + 1) % 3, (axis + 2) % 3), (0, 1, 2)) - level
        inside = (over > 0).astype(np.int8)
        count = inside[:, :-1, :-1] + inside[:, 1:, :-1] + inside[:, 1:, 1:] + inside[:, :-1, 1:]
        places = np.argwhere((count > 0) & (count < 4))[:, None] + corners
        start = over[places[..., 0], places[..., 1], places[..., 2]]
        end = np.roll(start, -1, axis=1)
        # The contour crosses two or four edges of each square, which are joined in pairs.
        crossed = (start > 0) != (end > 0)
        along = (start[crossed] / (start - end)[crossed])[:, None]
        points = (1 - along) * places[crossed] + along * np.roll(places, -1, axis=1)[crossed]
        segments.append(np.roll(points, axis, axis=1).reshape(-1, 2, 3))
    return view.spacing * (np.concatenate(segments) - (np.array(values.shape) - 1) / 2)


def _lines(segments: F64, colour: str, width: float, opacity: float) -> str:
    ends = np.rint(segments[:, :, :2]).astype(np.int64)
    ends[:, 1] -= ends[:, 0]
    ends = ends[ends[:, 1].any(axis=1)]
    if len(ends) == 0:
        return ""
    path = ("M%d %dl%d %d" * len(ends) % tuple(ends.ravel().tolist())).replace(" -", "-")
    return f'<path d="{path}" stroke="{colour}" stroke-width="{width}" opacity="{opacity}"/>'


def _sticks(atoms: Atoms, xyz: F64, in_front: Mask) -> str:
    """Returns the residues as sticks, which are faint in front, and lone atoms as dots."""
    residue = atoms.residues()
    lone = np.bincount(residue)[residue] == 1
    apart = np.linalg.norm(atoms.xyz[:, None] - atoms.xyz, axis=2)
    first, second = np.nonzero((apart < _LONGEST_BOND) & (apart > 0.9) & ~lone & ~lone[:, None])
    halves = np.stack([xyz[first], (xyz[first] + xyz[second]) / 2], axis=1)
    parts = []
    for element in np.unique(atoms.element).tolist():
        colour, own = _COLOURS.get(element, _OTHER), atoms.element == element
        parts.append(_lines(halves[(own & ~in_front)[first]], colour, 5, 0.9))
        parts.append(_lines(halves[(own & in_front)[first]], colour, 5, 0.25))
        parts += [
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="7" fill="{colour}"/>'
            for x, y, _ in xyz[own & lone].tolist()
        ]
    return "".join(parts)


def _labels(atoms: Atoms, xyz: F64, shown: Mask, blob: F64, named: tuple[str, ...]) -> str:
    """Returns labels that cover neither each other nor the blob, for the named residues first."""
    rows, places = np.flatnonzero(shown & (atoms.residue_name != "HOH")), defaultdict(list)
    # A label is about six times as wide as it is high.
    gaps = np.abs((xyz[rows, None, :2] - blob[:, :2]) / [3 * _FONT, _FONT]).max(axis=2)
    inside = (np.abs(xyz[rows, :2]) < [_WIDTH / 2 - 3 * _FONT, _HEIGHT / 2 - _FONT]).all(axis=1)
    gaps = np.where(inside, gaps.min(axis=1, initial=9), 0)
    for n in rows[np.argsort(gaps, kind="stable")][np.sort(gaps) > 1].tolist():
        places[residue_label(atoms, n)].append(xyz[n, :2].tolist())
    placed: list[tuple[float, float, str]] = []
    for text in sorted(places, key=lambda text: text not in named):
        for x, y in places[text]:
            if all(abs(x - a) > 6 * _FONT or abs(y - b) > 1.2 * _FONT for a, b, _ in placed):
                placed.append((x, y, text))
                break
    labels = "".join(
        f'<text x="{x:.0f}" y="{y:.0f}" {_TEXT}>{escape(text)}</text>'
        for x, y, text in placed[:_LABELS]
    )
    style = 'text-anchor="middle" stroke="#fff" stroke-width="4" paint-order="stroke"'
    return f"<g {style}>{labels}</g>"

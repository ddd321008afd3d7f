"""The crystal forms in the report: their table, and the correlation matrix with its tree."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from io import BytesIO

import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.records.rows import listed
from jfmerge.report.few_pairs import notes_on
from jfmerge.report.space_groups import space_group_text
from jfmerge.report.statistics import figure
from jfmerge.report.svg import text_svg
from jfmerge.report.tables import Figures, Row, Table
from jfmerge.report.text import number
from jfmerge.symmetry.crystal_forms import Correlations

# The tree is on the left, and shares its rows with the matrix.
_TREE, _LABELS, _SIDE, _TOP, _BELOW = 170, 34, 300, 4, 56
_MAX_LABELS, _MAX_READINGS = 18, 24
_LOW, _HIGH, _UNKNOWN = (255, 247, 220), (24, 82, 148), (170, 170, 170)
# Smaller differences than this are all drawn in dark colours.
_LEAST_RANGE, _MANY_DIGITS = 0.02, 0.3


def form_table(summary: Figures) -> Table:
    """Returns the sweeps, the crystal, the statistics and the file of each form."""

    def row(n: int, form: Figures) -> Row:
        overall = form["statistics"]
        styles = {"d_min": ".2f", "completeness": ".1%", "r_meas": ".3f", "cc_half": ".3f"}
        return Row(
            [
                f"{n}: {form['file']}",
                listed(form["sweeps"]),
                space_group_text(form if n > 1 else summary, most=2),
                " ".join(f"{value:.2f}" for value in form["cell"]),
                *(figure(overall, key, style) for key, style in styles.items()),
                figure(overall, "cc_anom", "z.2f"),
                number(form["r_iso"], ".0%"),
                form.get("verdict", summary["verdict"])["word"],
            ]
        )

    headings = ["Form", "Sweeps", "Group", "Cell", "d_min", "Complete", "R_meas", "CC½", "CC_anom"]
    rows = [row(n, form) for n, form in enumerate(summary["crystal_forms"], 1)]
    statistics = [form["statistics"] for form in summary["crystal_forms"]]
    notes = notes_on(statistics, ["cc_half", "cc_anom"])
    return Table([*headings, "R_iso", "Verdict"], rows, notes=notes)


def correlations_html(correlations: Correlations, sweeps: Sequence[Figures]) -> str:
    """Returns the tree of the sweeps beside their correlation matrix, as HTML with inline SVG."""
    numbers = correlations.sweeps.tolist()
    forms = [sweeps[n]["form"] or -1 - n for n in numbers]
    distance = 1 - correlations.matrix.astype(np.float64)
    order, joins = _tree(distance, forms)
    most = max(float(np.nanmax(distance, initial=0)), _LEAST_RANGE)
    step, left = _SIDE / len(order), _TREE + _LABELS

    def across(value: float) -> float:
        return _TREE - (_TREE - 14) * (min(value / most, 1) ** 0.5 if value == value else 1)

    ends = {n: (float(_TREE), _TOP + (row + 0.5) * step) for row, n in enumerate(order)}
    parts = [
        text_svg(left - 5, y + 4, str(numbers[n] + 1), "end")
        for n, (_, y) in list(ends.items())[:: -(-len(order) // _MAX_LABELS)]
    ]
    lines: dict[str, str] = {}
    for one, other, height in joins:
        (x, y), (other_x, other_y) = ends[one], ends[other]
        fork = min(across(height), x, other_x)
        colour = f"curve series-{(forms[one] - 1) % 3}" if forms[one] == forms[other] else "axis"
        line = f"M{x:.1f},{y:.1f}H{fork:.1f}V{other_y:.1f}H{other_x:.1f}"
        lines[colour] = lines.get(colour, "") + line
        ends[one], forms[one] = (fork, (y + other_y) / 2), forms[one] * (colour != "axis")
    parts += [f'<path class="{kind}" fill="none" d="{line}"/>' for kind, line in lines.items()]
    shown = distance[np.ix_(order, order)]
    parts.append(_image(np.sqrt(shown / most), left, _TOP, _SIDE, _SIDE))
    parts += _readings(1 - shown, [numbers[n] + 1 for n in order], left, step)

    bottom = _TOP + _SIDE + 10
    parts.append(f'<path class="axis" d="M{across(most)},{bottom}H{_TREE}"/>')
    parts.append(_image(np.linspace(1, 0, 64)[None], left, bottom, _SIDE, 8))
    # Both scales are even in R_iso, so that related forms show beside a foreign sweep.
    for n, share in enumerate(np.linspace(0, 1, 5).tolist()):
        label = f"{1 - most * share**2:.{2 if most > _MANY_DIGITS else 3}f}"
        anchor = {0: "end", 4: "start"}.get(n, "middle")
        if n % 2 == 0:
            parts.append(text_svg(left + _SIDE * (1 - share), bottom + 22, label, anchor))
            parts.append(text_svg(across(most * share**2), bottom + 22, label, anchor))
    parts += [text_svg(x, bottom + 40, "Correlation") for x in (_TREE / 2, left + _SIDE / 2)]
    some = f" {len(numbers)} of the sweeps are shown." if len(numbers) < len(sweeps) else ""
    return (
        '<div class="plot matrix"><div class="title"><b>Tree and correlation matrix</b></div>'
        f'<svg viewBox="0 0 {left + _SIDE + 20} {_TOP + _SIDE + _BELOW}" role="img" '
        f'aria-label="The tree and the correlations of the sweeps">{"".join(parts)}</svg>'
        '<div class="dim">Corrected for counting errors. Columns are in the order of the rows. '
        f"Grey: other cells, or too few reflections in common.{some}</div></div>"
    )


def _tree(distance: F64, forms: list[int]) -> tuple[list[int], list[tuple[int, int, float]]]:
    """Returns the order of the leaves, and the joins by average linkage with their distances.

    Each form is joined first, and a cluster has the number of its first leaf.
    """
    counts, sums = np.isfinite(distance).astype(float), np.nan_to_num(distance)
    apart = 4.0 * np.not_equal.outer(forms, forms)
    np.fill_diagonal(apart, np.inf)
    ranks = np.nan_to_num(distance, nan=2) + apart
    leaves, joins = {n: [n] for n in range(len(forms))}, []
    while len(leaves) > 1:
        one, other = sorted(divmod(int(ranks.argmin()), len(forms)))
        joins.append((one, other, sums[one, other] / (counts[one, other] or np.nan)))
        for table in sums, counts:
            table[:, one] = table[one] = table[one] + table[other]
        apart[other] = apart[:, other] = ranks[other] = ranks[:, other] = np.inf
        mean = np.where(counts[one] > 0, sums[one] / np.maximum(counts[one], 1), 2)
        ranks[one] = ranks[:, one] = mean + apart[one]
        leaves[one] += leaves.pop(other)
    return leaves[0], joins


def _image(shares: F64, x: float, y: float, width: float, height: float) -> str:
    """Returns a picture of values from 0, which is dark, to 1."""
    from PIL import Image

    levels = np.where(np.isfinite(shares), 254 * shares, 255).round().astype(np.uint8)
    image, file = Image.fromarray(levels), BytesIO()
    image.putpalette(
        np.vstack([np.linspace(_HIGH, _LOW, 255), _UNKNOWN]).astype(np.uint8).tobytes()
    )
    image.save(file, "png")
    return (
        f'<image x="{x}" y="{y}" width="{width}" height="{height}" preserveAspectRatio="none" '
        f'href="data:image/png;base64,{b64encode(file.getvalue()).decode()}"/>'
    )


def _readings(matrix: F64, numbers: list[int], left: float, step: float) -> Iterator[str]:
    """Yields the cells of a small matrix, which show their values under the pointer."""
    for row, column in np.argwhere(np.isfinite(matrix) & (len(matrix) <= _MAX_READINGS)).tolist():
        yield (
            f'<path opacity="0" d="M{left + column * step:.1f},{_TOP + row * step:.1f}'
            f'h{step:.1f}v{step:.1f}h-{step:.1f}z"><title>Sweeps {numbers[row]} and '
            f"{numbers[column]}: {matrix[row, column]:.3f}</title></path>"
        )

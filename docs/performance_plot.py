"""Draws performance.svg from the table of stages in performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).with_name("performance.md")
PANELS = {
    "6.3 M partials": ("H200", "Two cores"),
    "63 M partials": ("H200, 10 ×", "Two cores, 10 ×"),
}


def stage_table() -> tuple[list[str], list[list[str]]]:
    text = PAGE.read_text(encoding="utf-8")
    lines = text[text.index("| Stage |") :].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in lines)
    return headings, rows


def main() -> None:
    headings, rows = stage_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jfmerge"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    for axes, (title, columns) in zip(panels, PANELS.items(), strict=True):
        for shift, column, label in zip((-0.2, 0.2), columns, ("H200", "Two cores"), strict=True):
            times = [float(row[headings.index(column)].replace(",", "")) for row in rows]
            axes.barh(np.arange(len(rows)) + shift, np.divide(times, 1000), 0.4, label=label)
        axes.set(title=title, xlabel="seconds")
    panels[0].set_yticks(range(len(rows)), [row[0] for row in rows])
    panels[0].invert_yaxis()
    panels[1].legend()
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

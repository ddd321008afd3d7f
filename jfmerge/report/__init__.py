"""Presents jobs and their results as text, HTML and plots. Nothing here computes a result.

Begin with `text.py` for what a command prints, and `page.py` for report.html, whose `sections.py`
takes tables from `statistics.py`, `diagnoses.py` and `tables.py`, and plots from `frames.py`,
`plots.py` and `svg.py`. `jobs.py` shows jobs and
workers, and `batch.py` the data sets of a batch. The HTML itself is in `templates/`.
"""

"""A job's output folder: who holds it, what is in it, and how results move into it.

Begin with `folder`, which locks the folder and gives a job a staging folder to write in.

- `publishing` moves the staged files into place, and `manifest` decides what they may replace.
- `record` is the content of job.json, and `record_file` writes it. `log` writes jfmerge.log.
- `old_report` marks the report that a failed job leaves behind.
- `names` has the names of all these files.
- `without_job` publishes the files of `jfmerge ingest` and `jfmerge simulate`.
"""

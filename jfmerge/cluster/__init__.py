"""Where a job's graph runs. Only this package imports Dask, and only when a cluster is used."""

"""The stages of a job in their order, written against blocks and knowing nothing of Dask."""

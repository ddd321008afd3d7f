"""The Zarr v3 store of a job's observations and stage results. docs/store.md gives the layout."""

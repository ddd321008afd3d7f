"""Jobs on a Dask cluster. Only this package imports Dask.

- `client` and `job` are the user's side, and `scheduler_plugin` owns the jobs.
- `stage_tasks` turns a job's graph into Dask tasks.
- `remote_blocks` shares a stage's blocks among workers, by `block_orders` to a `block_actor` each.
- `worker_plugin` and `worker_registry` decide which workers get which tasks.
- `launch`, `local_workers` and `slurm` start the processes, and `security` guards them.
"""

"""One SLURM job that runs `jfmerge worker`. dask-jobqueue heads, submits and cancels it."""

import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import NamedTemporaryFile

import dask
from dask_jobqueue.slurm import SLURMJob

from jfmerge.cluster.address import Address
from jfmerge.cluster.network import Network
from jfmerge.cluster.slurm_options import SlurmOptions
from jfmerge.cluster.worker_options import WorkerOptions

# Of a job's memory. The rest is for the interpreter and for reading files.
_ADMITTED_SHARE = 0.75


def worker_command(scheduler: Address, slurm: SlurmOptions, options: WorkerOptions) -> list[str]:
    # Not every site confines a job, so the worker cannot tell what it was granted.
    threads = options.threads or max(slurm.cpus // max(slurm.gpus, 1), 1)
    options = replace(options, threads=threads)
    if not slurm.gpus and options.memory_limit is None:
        options = replace(options, memory_limit=f"{int(_ADMITTED_SHARE * slurm.bytes) >> 20}MiB")
    # -P keeps modules in the working directory, which others may write to, from being imported.
    command = [sys.executable, "-P", "-m", "jfmerge", "worker", str(scheduler)]
    command += [f"--device={'gpu' if slurm.gpus else 'cpu'}", f"--workers={slurm.gpus or 1}"]
    if scheduler.tls is not None:
        command.append(f"--tls={scheduler.tls.absolute()}")
    elif scheduler.insecure:
        command.append("--insecure")
    return command + options.flags()


def script_for(network: Network, slurm: SlurmOptions, options: WorkerOptions) -> str:
    """What a cluster on this network would submit."""
    host = socket.gethostname() if network.host == "0.0.0.0" else network.host
    address = Address(host, network.port, network.tls, network.insecure)
    return WorkerJob(slurm, worker_command(address, slurm, options)).job_script()


class WorkerJob(SLURMJob):  # type: ignore[misc]
    def __init__(self, slurm: SlurmOptions, command: list[str]) -> None:
        self._logs = slurm.logs
        # The log can name any job's files.
        log = self._log(shlex.quote(slurm.logs), "${SLURM_JOB_ID:-}")
        hide_log = f"chmod go= {log} 2>/dev/null || true"
        self._body = [hide_log, slurm.prologue.strip(), f"exec {shlex.join(command)}"]
        # A job that is requeued would come back after its replacement.
        directives = ["--no-requeue"]
        directives.append(f'--output="{self._log(slurm.logs.replace("%", "%%"), "%j")}"')
        if slurm.gpus:
            kind = f"{slurm.gpu_type}:" if slurm.gpu_type else ""
            directives.append(f"--gres=gpu:{kind}{slurm.gpus}")
        # A folder of logs in Dask's configuration would take the errors away from `log_file`.
        with dask.config.set({"jobqueue.slurm.log-directory": None}):
            super().__init__(
                job_name="jfmerge-worker",
                queue=slurm.queue,
                account=slurm.account,
                walltime=slurm.walltime,
                cores=1,
                processes=1,
                memory=slurm.bytes,
                job_cpu=slurm.cpus,
                job_mem=f"{-(-slurm.bytes // 2**20)}M",
                job_extra_directives=[*directives, *slurm.directives],
            )

    def job_script(self) -> str:
        """dask-jobqueue's own runs Dask's worker command, and quotes none of its words."""
        return "\n".join(filter(None, [self.shebang, self.job_header, *self._body])) + "\n"

    @contextmanager
    def job_file(self) -> Iterator[str]:
        """dask-jobqueue's own frees the name before writing, when another user can take it."""
        with NamedTemporaryFile("w", encoding="utf-8", suffix=".sh") as file:
            file.write(self.job_script())
            file.flush()
            yield file.name

    @property
    def log_file(self) -> str:
        return self._log(self._logs, self.job_id)

    @staticmethod
    def _log(folder: str, job: str) -> str:
        return f"{folder}/jfmerge-worker-{job}.log"

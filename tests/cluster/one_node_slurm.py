"""A SLURM of the tests' own, on loopback. They never submit to a site's."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.cluster.commands import MOST_SECONDS, until

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_CONFIGURATION = """\
ClusterName=tests
SlurmctldHost={node}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={node} NodeAddr=127.0.0.1 CPUs=8 RealMemory=32000
PartitionName=main Nodes={node} Default=YES State=UP
"""


@contextmanager
def one_node_slurm():
    """Gives the environment in which SLURM's commands find it."""
    programs = {name: shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd")}
    if not (shutil.which("sbatch") and all(programs.values())):
        pytest.skip("SLURM's sbatch, controller and node daemon, or munge, are not installed")
    # The daemons can be made to bind one address, but only that of the machine's name.
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("this machine's name is not 127.0.0.1, so SLURM would listen elsewhere")
    with ExitStack() as stack:
        # A socket's path must be short, and munge wants it open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        environment = {"SLURM_CONF": str(_configure(folder))}

        def start(name, *args):
            daemon = psutil.Popen([programs[name], *args], env=os.environ | environment)
            stack.callback(daemon.wait, MOST_SECONDS)
            stack.callback(daemon.terminate)
            return daemon

        files = ("socket", "key-file", "pid-file", "seed-file")
        start("munged", "--foreground", *(f"--{name}={folder}/munge.{name}" for name in files))
        until((folder / "munge.socket").exists)
        daemons = [start("slurmctld", "-D"), start("slurmd", "-D")]
        for daemon in daemons:
            assert until(lambda daemon=daemon: _listening(daemon), 30) == {"127.0.0.1"}
        until(lambda: slurm(environment, "sinfo", "--noheader", "--format=%T") == ["idle"], 30)
        try:
            yield environment
        finally:
            slurm(environment, "scancel", "--partition=main")
            until(lambda: not slurm(environment, "squeue", "--noheader"))


def slurm(environment, *command):
    """The words that a command prints."""
    return subprocess.check_output(command, env=os.environ | environment, text=True).split()


def _configure(folder):
    (folder / "munge.key-file").touch(0o600)
    (folder / "munge.key-file").write_bytes(os.urandom(128))
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        ports = [each.getsockname()[1] for each in (one, two)]
    node = socket.gethostname().partition(".")[0]
    text = _CONFIGURATION.format(node=node, ports=ports, user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(text)
    return folder / "slurm.conf"


def _listening(daemon):
    return {each.laddr.ip for each in daemon.net_connections() if each.status == psutil.CONN_LISTEN}

"""A scheduler and three workers on hosts of their own, with TLS. One is cut off and comes back.

That worker still reaches the files, and does not know that it has been given up. This is the worst
case for the rule that a folder has one writer.
"""

import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import jfmerge
from jfmerge.cluster.network import client_of
from jfmerge.cluster.security import make_certificates
from tests.cluster.commands import MOST_SECONDS, running, running_cluster, until
from tests.cluster.namespaces import connected_hosts
from tests.helpers import assert_identical, merge

pytest.importorskip("cryptography")

IN_BLOCKS = {"block_rows": 7000}
# A job is named after the point at which it waits, for as long as `hold-POINT-HOST` exists.
# `publish` is half way through moving its results into place.
HOOKS = """
import os, time
from pathlib import Path
from jfmerge.pipeline import context
from jfmerge.pipeline.output import publishing

def mark(kind, folder):
    return folder.parent / f"{kind}-{folder.name}-{os.environ['HOST_NAME']}"

def reach(point, folder):
    if point == folder.name:
        mark("reached", folder).touch()
        while mark("hold", folder).exists():
            time.sleep(0.02)

def begin_stage(self, stage, usual=context.Context._begin_stage):
    usual(self, stage)
    reach(stage, self.folder.path)

def move_in(item, target, *more, usual=publishing.move_in):
    moved = usual(item, target, *more)
    if target.suffix == ".mtz":
        reach("publish", Path(os.path.normpath(target.parent)))
    return moved

def leave(self, *error, usual=context.Context.__exit__):
    usual(self, *error)
    if mark("reached", self.folder.path).exists():
        mark("left", self.folder.path).touch()

context.Context._begin_stage, context.Context.__exit__ = begin_stage, leave
publishing.move_in = move_in
"""


@contextmanager
def cluster_of_hosts(folder, **environment):
    """A scheduler on its own host. `start` adds a worker on each of some of the three `nodes`."""
    make_certificates(tls := folder / "tls")
    with ExitStack() as stack:
        head, *nodes = stack.enter_context(connected_hosts("head", "node1", "node2", "node3"))
        flags = ("--workers=0", f"--host={head.address}", f"--tls={tls}")
        scheduler = running_cluster(folder, *flags, prefix=head.prefix, **environment)
        address = stack.enter_context(scheduler).address
        with head.entered():
            cluster = stack.enter_context(jfmerge.connect(address, tls))
            client = stack.enter_context(client_of(address, tls))
        commands = {}

        def start(*hosts):
            for host in hosts:
                words = ("worker", address, "--device=cpu", "--jobs-per-worker=3", f"--tls={tls}")
                command = running(
                    folder / host.name, *words, prefix=host.prefix, HOST_NAME=host.name
                )
                commands[host] = stack.enter_context(command)
            until(lambda: len(cluster.workers()) == len(commands))
            new = [each for host in hosts for each in workers_on(host, cluster)]
            client.run(exec, HOOKS, {}, workers=new)

        yield SimpleNamespace(
            cluster=cluster, client=client, nodes=nodes, start=start, commands=commands
        )


def workers_on(host, cluster):
    addresses = [worker["address"] for worker in cluster.workers()]
    return [each for each in addresses if each.startswith(f"tls://{host.address}:")]


def files_in(*folders):
    """Everything in them, but for what the scheduler writes meanwhile.

    That is the lock and job.json, and the log unless the job is publishing.
    """
    found = set()
    for folder in folders:
        of_scheduler = "lock|job.json" if folder.name == "publish" else r"lock|job.json|[.-]log"
        for path in folder.rglob("*"):
            if not re.search(of_scheduler, path.name):
                status = path.stat()
                content = path.is_dir() or (status.st_size, status.st_mtime_ns)
                found.add((path, status.st_ino, content))
    return found


@pytest.mark.slow
def test_jobs_move_from_a_host_that_is_cut_off_and_it_writes_nothing_more(partials, tmp_path):
    points, spread = ("corrections", "write", "publish"), "error_model"

    def marks(kind, point):
        return sorted(tmp_path.glob(f"{kind}-{point}-*"))

    def release(point, hosts):
        for host in hosts:
            (tmp_path / f"hold-{point}-{host.name}").unlink()

    # The watchdog acts after a fifth of this, long before the worker's connections time out.
    with cluster_of_hosts(tmp_path, DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL="15s") as site:
        cluster, (lost, *others) = site.cluster, site.nodes
        for point in (*points, spread):
            for host in site.nodes:
                (tmp_path / f"hold-{point}-{host.name}").touch()
        site.start(lost)
        jobs = {point: cluster.submit(partials, tmp_path / point) for point in points}
        until(lambda: all(marks("reached", point) for point in points))
        site.start(*others)
        in_blocks = cluster.submit(partials, tmp_path / spread, **IN_BLOCKS)
        until(lambda: marks("reached", spread))
        (before,) = workers_on(lost, cluster)
        assert any(
            key.startswith(f"blocks-{in_blocks.id}") for key in site.client.has_what()[before]
        )

        lost.set_link("down")
        release(spread, site.nodes)
        calm = merge(partials, tmp_path / "calm")
        calm_in_blocks = merge(partials, tmp_path / "calm-in-blocks", **IN_BLOCKS)
        until(lambda: all(len(marks("reached", point)) == 2 for point in points))
        results = [(in_blocks.result(MOST_SECONDS), calm_in_blocks)]

        # Each job now waits at the same point on two hosts. The one that was given up goes on.
        held = files_in(*(tmp_path / point for point in points))
        for point in points:
            assert not marks("left", point)
            release(point, [lost])
        until(lambda: all(marks("left", point) for point in points))
        assert files_in(*(tmp_path / point for point in points)) == held

        lost.set_link("up")
        for point, job in jobs.items():
            release(point, others)
            results.append((job.result(MOST_SECONDS), calm))
        assert [(each["state"], each["attempts"]) for each in cluster.jobs()] == [
            *[("ok", 2)] * len(points),
            ("ok", 1),
        ]
        (after,) = until(lambda: workers_on(lost, cluster))
        assert after != before
        assert site.client.submit(abs, -1, workers=[after]).result(MOST_SECONDS) == 1
        assert site.commands[lost].stop() == 0
    for result, expected in results:
        assert_identical(result, expected)
        for name in ("merged.mtz", "unmerged.mtz"):
            assert (result.output / name).read_bytes() == (expected.output / name).read_bytes()

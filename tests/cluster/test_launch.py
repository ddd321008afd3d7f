"""`jfmerge cluster` and `jfmerge worker`. Every server here binds 127.0.0.1."""

import os
import re
import signal
import socket
from contextlib import ExitStack
from importlib.util import find_spec
from urllib.request import ProxyHandler, build_opener

import pytest
from distributed import Security

from jfmerge import InputError, ResourceError
from jfmerge.cluster.launch import scheduler_settings
from jfmerge.cluster.local_workers import nanny_settings, plan_workers
from jfmerge.cluster.network import Network, check_listening, client_of, parse_address
from jfmerge.cluster.worker_options import WorkerOptions
from tests.cluster.commands import MOST_SECONDS, running, running_cluster, until, workers_of
from tests.helpers import assert_identical, merge, python

# Reserved for documentation. It is refused or put into settings, and never bound or called.
ELSEWHERE = "192.0.2.1"
LIMITS = ["--memory-limit=2GiB", "--busy-timeout=7", "--jobs-per-worker=3", "--threads=5"]


def plan(device, workers, cpu_workers=None):
    return plan_workers(device, workers, cpu_workers, WorkerOptions())


def fetch(link):
    with build_opener(ProxyHandler({})).open(link, timeout=MOST_SECONDS) as reply:
        return reply.read().decode()


def name_of(worker_command):
    return re.search(r"joined \S+ as (\S+)", worker_command.log)[1]


def refusal(*args, code=2, **environment):
    finished = python("-m", "jfmerge", *args, **environment)
    assert (finished.returncode, finished.stdout) == (code, ""), finished.stderr
    (message,) = finished.stderr.splitlines()
    return message


def test_a_cluster_from_its_start_to_ctrl_c(tmp_path):
    file = tmp_path / "address"
    flags = ["--device=cpu", f"--address-file={file}", *LIMITS]
    with running_cluster(tmp_path, *flags) as cluster, client_of(cluster.address) as client:
        assert file.read_text() == f"{cluster.address}\n"
        # The scheduler, the nanny, the worker and two HTTP servers.
        assert [each.ip for each in cluster.listening()] == ["127.0.0.1"] * 5
        ((name, worker),) = workers_of(client).items()
        assert (worker["nthreads"], worker["memory_limit"]) == (4, 0)
        (environment,) = client.run(lambda: dict(os.environ)).values()
        names = ("MEMORY_LIMIT", "BUSY_TIMEOUT", "JOBS", "THREADS")
        assert [environment[f"JFMERGE_{each}"] for each in names] == ["2GiB", "7.0", "3", "5"]
        if find_spec("bokeh"):
            assert "bokeh" in fetch(cluster.dashboard.replace("jfmerge", "status"))
        if find_spec("prometheus_client"):
            assert "dask_scheduler_workers" in fetch(
                cluster.dashboard.replace("jfmerge", "metrics")
            )

        # The nanny restarts a worker that dies, and the cluster a nanny that gives up.
        os.kill(*client.run(os.getpid).values(), signal.SIGKILL)
        until(lambda: cluster.log.count(f"worker {name} joined") == 2)
        assert client.submit(abs, -2).result(MOST_SECONDS) == 2
        # Dask does not retire the only holder of a result.
        until(lambda: not any(client.has_what().values()))
        client.retire_workers(list(client.nthreads()))
        until(lambda: cluster.log.count(f"worker {name} joined") == 3)
        assert client.submit(abs, -1).result(MOST_SECONDS) == 1

        client.close()
        assert cluster.stop(signal.SIGINT, group=True) == 0
    assert not file.exists()
    assert "Traceback" not in cluster.log


@pytest.mark.slow
def test_a_worker_rejoins_after_a_freeze_and_ends_when_retired_or_without_scheduler(tmp_path):
    # The watchdog acts after a fifth of this.
    quick = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "10s"}
    with running_cluster(tmp_path, "--workers=0", **quick) as cluster, ExitStack() as stack:
        command = ("worker", cluster.address, "--device=cpu")
        commands = [stack.enter_context(running(tmp_path / name, *command)) for name in "ab"]
        retired, left = commands
        until(lambda: all("joined" in each.log for each in commands))
        assert [each.ip for each in left.listening()] == ["127.0.0.1"] * 3
        os.killpg(left.process.pid, signal.SIGSTOP)
        try:
            with client_of(cluster.address) as client:
                client.retire_workers(names=[name_of(retired)])
                until(lambda: not workers_of(client))
        finally:
            os.killpg(left.process.pid, signal.SIGCONT)
        assert "has been silent for" in cluster.log
        assert retired.process.wait(MOST_SECONDS) == 3
        assert "retired the worker" in retired.log.splitlines()[-1]
        until(lambda: "is back" in left.log)
        cluster.stop(signal.SIGKILL)
        assert left.process.wait(MOST_SECONDS) == 3
    assert f"the scheduler at {cluster.address} has gone" in left.log.splitlines()[-1]
    assert "open jobs will end with this scheduler" in cluster.log


def test_a_killed_cluster_leaves_nothing_and_can_start_again_at_once(tmp_path):
    file, own = tmp_path / "address", {"TMPDIR": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    with running_cluster(tmp_path, "--device=cpu", f"--address-file={file}", **own) as first:
        state = until(lambda: re.search(r"open jobs are kept in (.*)", first.log))[1]
        (scratch,) = tmp_path.glob("jfmerge-dask-*")
        command = ("cluster", "--port=0", "--workers=0", f"--address-file={file}")
        assert f"(process {first.process.pid} on " in refusal(*command, code=3, **own)
        assert file.read_text() == f"{first.address}\n"
        # This also waits for the worker, which gets no signal.
        first.stop(signal.SIGKILL)
        until(lambda: not file.exists())
    port = f"--port={first.address.rpartition(':')[2]}"
    with running_cluster(tmp_path, "--workers=0", port, f"--state={state}", **own) as second:
        assert second.address == first.address
        assert not scratch.exists()


def test_a_mixed_cluster_with_a_second_worker_on_its_card(gpu, partials, tmp_path):
    with (
        running_cluster(tmp_path, "--workers=1", "--cpu-workers=1", *LIMITS) as cluster,
        running(
            tmp_path / "more", "worker", cluster.address, "--workers=1", "--cpu-workers=0", *LIMITS
        ) as more,
        client_of(cluster.address) as client,
    ):
        until(lambda: "joined" in more.log or more.process.poll() is not None)
        workers = workers_of(client).values()
        assert sorted(each["resources"].get("GPU", 0) for each in workers) == [0, 1, 1]
        assert {(each["nthreads"], each["memory_limit"] or 0) for each in workers} == {(4, 0)}
        assert set(client.run(os.getenv, "JFMERGE_MEMORY_LIMIT").values()) == {"2GiB"}
        stores = client.run(lambda dask_worker: type(dask_worker.data).__name__)
        assert set(stores.values()) == {"dict"}, "something would spill"
        assert {each.ip for each in cluster.listening() | more.listening()} == {"127.0.0.1"}
        options = {"device": gpu, "block_rows": 9000}
        there = merge(partials, tmp_path / "out", scheduler=cluster.address, **options)
        assert_identical(merge(partials, **options), there)
        client.close()
        assert cluster.stop() == 0
        assert more.process.wait(MOST_SECONDS) == 3


def test_a_port_in_use_is_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("cluster", "--workers=0", f"--port={port}", code=3)
        assert f"port {port} of 127.0.0.1 is in use" in message
        with pytest.raises(ResourceError, match="choose another with --dashboard"):
            scheduler_settings(Network(dashboard=str(port)))


def test_the_command_refuses_another_address_without_tls():
    assert "--insecure" in refusal("cluster", f"--host={ELSEWHERE}", "--port=0")


@pytest.mark.parametrize("host", [ELSEWHERE, "0.0.0.0", "0", "node7", "127.0.0.1.example.org"])
def test_every_way_off_loopback_is_guarded(host):
    here = parse_address("tcp://127.0.0.1:1", None)
    for attempt in (
        lambda: Network(host=host),
        lambda: Network(dashboard=f"{host}:8787"),
        lambda: check_listening(parse_address(f"tcp://{host}:1", None), None),
        lambda: check_listening(here, host),
    ):
        with pytest.raises(InputError, match="is not loopback"):
            attempt()


def test_http_servers_stay_on_loopback_when_the_cluster_does_not(tmp_path):
    settings = scheduler_settings(Network(host=ELSEWHERE, port=0, insecure=True))
    assert (settings["host"], settings["dashboard_address"]) == (ELSEWHERE, "127.0.0.1:0")
    settings = nanny_settings(f"tcp://{ELSEWHERE}:1", Security(), None, tmp_path)
    assert (settings["host"], settings["dashboard_address"]) == (None, "127.0.0.1:0")
    assert Network(dashboard=":9000").dashboard_socket == ("127.0.0.1", 9000)


@pytest.mark.parametrize(
    ("attempt", "named"),
    [
        (lambda: Network(port=65536), "--port"),
        (lambda: Network(host="", insecure=True), "--host"),
        (lambda: Network(host="a b", insecure=True), "--host"),
        (lambda: Network(dashboard="localhost"), "--dashboard"),
        (lambda: WorkerOptions(memory_limit="much"), "--memory-limit"),
        (lambda: WorkerOptions(busy_timeout=float("nan")), "--busy-timeout"),
        (lambda: WorkerOptions(busy_timeout=1e8), "--busy-timeout"),
        (lambda: WorkerOptions(threads=0), "--threads"),
        (lambda: plan("tpu", None), "--device"),
        (lambda: plan("cpu", -1), "--workers"),
        (lambda: client_of("127.0.0.1"), "not a scheduler's address"),
        (lambda: client_of("http://127.0.0.1:1"), "not a scheduler's address"),
        (lambda: client_of("tcp://127.0.0.1:65536"), "not a scheduler's address"),
    ],
)
def test_a_bad_value_is_named(attempt, named):
    with pytest.raises(InputError, match=named):
        attempt()


def test_how_many_workers_start():
    plans = [plan("cpu", None), plan("cpu", 2, 1), plan("gpu", 0, 2), plan("auto", 0)]
    assert [(each.gpus, each.cpu_workers) for each in plans] == [([], n) for n in (1, 3, 2, 0)]
    with pytest.raises(ResourceError, match="GPU"):
        plan("gpu", 999)


def test_a_port_where_no_scheduler_answers(monkeypatch):
    monkeypatch.setattr("jfmerge.cluster.network._PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("jfmerge.cluster.network.REPLY_SECONDS", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(ResourceError, match="no scheduler answered"):
            client_of(address)
        ours.listen()
        with pytest.raises(ResourceError, match="no scheduler replied"):
            client_of(address)

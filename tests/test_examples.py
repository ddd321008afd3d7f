"""The files in workflows/ and deploy/ work as their comments say."""

import os
import shutil
import socket
import subprocess
import sys

import psutil

from tests.helpers import ROOT, assert_identical, merge, output_of, read_summary


def test_the_job_file(tmp_path):
    shutil.copytree(ROOT / "workflows", tmp_path / "workflows")
    output_of("-m", "jfmerge", "simulate", "-o", "demo/input", cwd=tmp_path)
    output_of("-m", "jfmerge", "run", "workflows/merge.toml", cwd=tmp_path)
    summary = read_summary(tmp_path / "demo" / "from-job-file")
    assert summary["d_min"] >= 2.3
    assert summary["frames"]["dropped"]["excluded_frame"] == ["461-480"]


def test_the_script_that_merges_arrays():
    assert "23276 read, 23276 merged" in output_of(ROOT / "workflows" / "from_arrays.py")


def test_the_standing_cluster_serves_a_job_on_loopback_and_stops_whole(partials, device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    script = subprocess.Popen(
        ["bash", ROOT / "deploy" / "local-cluster.sh", device.name, str(port)],
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": path},
    )
    try:
        remote = merge(partials, device=device, scheduler=f"tcp://127.0.0.1:{port}")
        started = psutil.Process(script.pid).children(recursive=True)
        sockets = [found for process in started for found in process.net_connections()]
        assert {found.laddr.ip for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}
    finally:
        script.terminate()
        script.wait(60)
    assert_identical(remote, merge(partials, device=device))
    _, alive = psutil.wait_procs(started, timeout=30)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]

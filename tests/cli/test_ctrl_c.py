"""Ctrl-C at awkward moments ends a command with one line, and never with a traceback."""

import subprocess
import sys
from textwrap import dedent, indent

import pytest

from tests.helpers import child_environment

PRELUDE = """
import atexit, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from jfmerge.cli.main import main
def ctrl_c():
    os.killpg(0, signal.SIGINT)
"""
INTERRUPTED = 130, "jfmerge: interrupted\n"


def ending(script, folder, *args):
    """In a session of its own, so that its Ctrl-C reaches only it and its children."""
    ended = subprocess.run(
        [sys.executable, "-c", f"{PRELUDE}{dedent(script)}\nmain()", *args],
        cwd=folder,
        env=child_environment(),
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=60,
    )
    return (ended.returncode, ended.stderr), ended.stdout


def ending_of_command(body, folder, name="trial"):
    define = f"from jfmerge.cli.app import app\ndef trial():\n{indent(dedent(body), '    ')}\n"
    return ending(f"{define}app.add(trial, {name!r})", folder, name)


def test_before_the_commands_are_imported(tmp_path):
    script = """
    assert not {"click", "jfmerge.errors"} & sys.modules.keys()
    sys.addaudithook(lambda event, args: event == "import" and args[0] == "click" and ctrl_c())
    """
    assert ending(script, tmp_path, "--help") == (INTERRUPTED, "")


def test_an_import_is_finished_first(tmp_path):
    (tmp_path / "fragile.py").write_text("import __main__\n__main__.ctrl_c()\nprint('whole')")
    body = "import fragile\nthreading.Event().wait()"
    assert ending_of_command(body, tmp_path) == (INTERRUPTED, "whole\n")


def test_again_and_again_while_libraries_fail(tmp_path):
    body = """
    atexit.register(ctrl_c)
    try:
        try:
            ctrl_c()
        finally:
            (thread := threading.Thread(target=lambda: 1 / 0)).start()
            thread.join()
            ctrl_c()
    except KeyboardInterrupt:
        raise RuntimeError("as a library might")
    """
    assert ending_of_command(body, tmp_path) == (INTERRUPTED, "")


def test_after_the_work_its_output_and_exit_code_stand(tmp_path):
    body = "atexit.register(ctrl_c)\nprint('done')\nsys.exit(3)"
    assert ending_of_command(body, tmp_path) == ((3, ""), "done\n")


def test_a_bug_still_gives_its_traceback(tmp_path):
    (code, errors), _ = ending_of_command("1 / 0", tmp_path)
    assert code == 1 and "ZeroDivisionError" in errors


@pytest.mark.parametrize("moment", ["", "pool.submit(int).result()"])
def test_the_processes_that_compile_end_quietly(tmp_path, moment):
    body = f"""
    from jfmerge.pipeline.interrupts import process_pool
    with process_pool(1) as pool:
        {moment}
        pool.submit(time.sleep, 600)
        ctrl_c()
    """
    assert ending_of_command(body, tmp_path) == (INTERRUPTED, "")


def test_a_clusters_workers_do_not_get_it(tmp_path):
    body = """
    import subprocess
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as child:
        try:
            ctrl_c()
            # An endless wait would miss a signal that comes just as it begins.
            while True:
                time.sleep(0.05)
        finally:
            child.stdin.close()
            print(child.wait())
    """
    assert ending_of_command(body, tmp_path, "cluster") == (INTERRUPTED, "0\n")

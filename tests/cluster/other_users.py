"""Running Python as another Unix user, which only root can do."""

import json
import os
import pwd
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cluster.commands import MOST_SECONDS
from tests.helpers import child_environment

NAME = "daemon"


def other_user():
    """The account's entry. It is not `nobody`, whose number has a meaning of its own."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    return pwd.getpwnam(NAME)


@contextmanager
def started_as_other(imports, body, *args):
    """The user changes after the imports, since the interpreter may lie in root's home."""
    user = other_user()
    change = f"import os; os.setgroups([]); os.setgid({user.pw_gid}); os.setuid({user.pw_uid})"
    program = "\n".join(
        ["import encodings.ascii, encodings.idna, json, sys", imports, change, body]
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, *map(str, args)],
        env=child_environment(),
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def answer_of_other(imports, body, *args):
    """What the body prints, as JSON."""
    with started_as_other(imports, body, *args) as process:
        return json.loads(process.communicate(timeout=MOST_SECONDS)[0])

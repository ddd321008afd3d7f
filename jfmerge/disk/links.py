"""Sharing a file that is never changed in place."""

import os
import shutil


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

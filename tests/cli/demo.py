"""What `jfmerge demo` must find. On the CPU the first guide runs it."""

import re

from tests.helpers import frames_noted, read_summary


def assert_demo_is_right(folder, printed):
    summary = read_summary(folder)
    assert frames_noted(summary) == {"dropped": {"blank_frame": ["301-306"]}, "weak": ["121"]}
    assert summary["ice_rings"]
    assert float(re.search(r"Against the truth: R ([\d.]+)", printed)[1]) < 0.03
    assert (summary["mr"]["verdict"], summary["mr"]["copies"]) == ("solved", 1)
    assert summary["mr"]["space_group"] == summary["space_group"] == "P 43 21 2"
    assert summary["mr"]["r_free"] < 0.45

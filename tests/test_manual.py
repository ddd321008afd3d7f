"""The manual agrees with the product."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.demo import assert_demo_is_right
from tests.helpers import ROOT, child_environment, read_summary
from tests.interface.surface import commands

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# In this order, since the last two use the files of the first one's demo.
GUIDES = ["one_crystal", "many_crystals", "campaign", "cluster"]
# Of gemmi, NVRTC, pip and sbatch.
OTHER_PROGRAMS_FLAGS = {"--depo", "--fmad", "--no-deps", "--gres"}
# Only a guard against a hang: a first run compiles every kernel.
MOST_SECONDS = 900


def fenced(text, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def printed_by_shell(script, folder):
    """With `jfmerge` on the path, whether or not it is installed. Every command must succeed."""
    launcher, log = folder / "bin" / "jfmerge", folder / "shell.log"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m jfmerge "$@"\n')
    launcher.chmod(0o755)
    path = f"{launcher.parent}{os.pathsep}{os.environ['PATH']}"
    own = {"PATH": path, "JFMERGE_SCHEDULER": "", "JFMERGE_TLS": ""}
    with log.open("w") as stream:
        shell = subprocess.Popen(
            ["bash", "-euc", script],
            cwd=folder,
            env=child_environment() | own,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        assert shell.wait(MOST_SECONDS) == 0, log.read_text(encoding="utf-8")
    finally:
        # After a failure the cluster is still there.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
    return log.read_text(encoding="utf-8")


def test_the_guides_run_and_show_what_they_say(tmp_path):
    page = "".join(PAGES[ROOT / "docs" / "guides" / f"{name}.md"] for name in GUIDES)
    printed = printed_by_shell(fenced(page, "sh"), tmp_path)
    assert [line for line in fenced(page, "text").splitlines() if line not in printed] == []
    named = re.findall(r"`(?!workflows/)(\w+/[\w/]+\.\w+)`", page)
    assert len(named) > 5
    assert [name for name in named if not (tmp_path / name).is_file()] == []
    assert_demo_is_right(tmp_path / "demo", printed)

    plain, masked, placed, final, wedges, *soaks = (
        read_summary(tmp_path / name)
        for name in ("plain", "masked", "placed", "final", "wedges", "results/x1", "results/x2")
    )
    assert plain["error_model"]["isa"] == pytest.approx(30, abs=2)
    assert plain["dropped"]["lost_in_shadow"] == pytest.approx(2300, rel=0.1)
    assert plain["dropped"]["outlier"] == pytest.approx(1200, rel=0.1)
    assert masked["dropped"]["shadowed"] == pytest.approx(6900, rel=0.05)
    assert masked["dropped"]["outlier"] < 200
    assert masked["verdict"]["harms"] == ["ice_rings"]
    assert placed["mr"]["space_group"] == "P 43 21 2"
    assert "Dask worker" in final["hardware"]
    assert (tmp_path / "final" / "deposition.cif").is_file()
    assert [form["sweeps"] for form in wedges["crystal_forms"]] == [[1, 2], [3]]
    for soak in soaks:
        assert soak["refinement"]["in_model_frame"]
        assert soak["refinement"]["free_set"]["from"] == "reference"
        assert soak["blobs"] == []


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    others = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
    texts = PAGES | {path: path.read_text(encoding="utf-8") for path in others}
    for page, text in texts.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([^)\s]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(texts[target])):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
    readme, *pages = PAGES
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in PAGES[readme]] == []


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text))


def spellings(command):
    """Of each option: a switch has two."""
    found = [flags_in(" ".join([*each.opts, *each.secondary_opts])) for each in command.params]
    return list(filter(None, found))


def assert_flags(text, real):
    """One spelling of each, and no other flag."""
    written = flags_in(text) - {"--help"}
    assert [own for own in real if not own & written] == []
    assert written.difference(*real) == set()


def test_the_options_page_has_every_command_and_flag_and_no_other():
    page, real = PAGES[ROOT / "docs" / "options.md"], dict(commands())
    assert_flags(page, [own for command in real.values() for own in spellings(command)])
    _, listed, of_run, of_others, of_benches, *_ = page.split("\n## ")
    first_cells = "\n".join(re.findall(r"^\| (.*?) \|", listed + of_benches, re.MULTILINE))
    named = re.findall(r"`(?:jfmerge )?([a-z]+(?: [a-z]+)?)[ `]", first_cells)
    assert {"jfmerge", *(f"jfmerge {name}" for name in named)} == real.keys()
    rows = dict(re.findall(r"^\| `(.*?)` \| (.*)", of_others, re.MULTILINE))
    for name, row in re.findall(r"^\| `([a-z ]*[a-z]).*?` \| (.*)", of_benches, re.MULTILINE):
        # The sentence above the table gives these two.
        rows[name] = row + " --json" * (name != "bench limits")
        rows[name] += " --device" * (name not in {"bench read", "bench symmetry"})
    like_run = {"run", "submit", "mask", "mr", "refine"}
    assert_flags(
        f"--output {of_run}", [o for n in like_run for o in spellings(real[f"jfmerge {n}"])]
    )
    for name in {*named, *rows} - like_run:
        assert_flags(rows.get(name, ""), spellings(real[f"jfmerge {name}"]))


def test_no_page_names_a_flag_that_does_not_exist():
    real = [own for _, command in commands() for own in spellings(command)]
    written = flags_in("\n".join(PAGES.values()))
    assert written.difference({"--help"}, OTHER_PROGRAMS_FLAGS, *real) == set()

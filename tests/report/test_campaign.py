"""Which blob is a crystal's best, among the blobs of a campaign."""

import csv
import io
import re

import numpy as np
import pytest

from jfmerge.batch.overview import rows_of
from jfmerge.batch.state_file import FAILED, OK, Entry, JobOutcome
from jfmerge.report.batch import batch_csv, figures_of
from jfmerge.report.batch_page import batch_page
from jfmerge.report.campaign import find_hits

BUFFER, POCKET = (5.0, 8.0, 3.0), (15.0, 3.0, 20.0)
# Under the operator −y, x, z + 1/4, in the next cell.
BUFFER_MATE = (32.0, 5.0, 15.0)


def crystal(*blobs, model="a.pdb", edge=40.0, searched=False, fit="good"):
    """Returns the figures of a crystal with blobs, each a position, a score and maybe residues."""
    listed = [
        {"position": list(xyz), "score": score, "volume": 30.0, "residues": names or ["A/ALA 1"]}
        for xyz, score, *names in sorted(blobs, key=lambda blob: -blob[1])
    ]
    form = {"model": model, "space_group": "P 41", "cell": [edge, edge, 48.0, 90, 90, 90]}
    refinement = form | {"r_free": 0.21, "fit": fit, "in_model_frame": not searched}
    return figures_of({"refinement": refinement, "blobs": listed})


def scores(crystals):
    return [hit.get("blob_score") for hit in find_hits(crystals)]


def test_a_buffer_is_no_hit_at_any_of_its_symmetry_equivalents():
    crystals = [crystal(([BUFFER, BUFFER_MATE][n % 2], 20.0 + n)) for n in range(5)]
    hits = find_hits([*crystals, crystal((BUFFER, 20.0), (POCKET, 6.0, "A/HIS 41")), {}])
    assert [hit.get("blob_score") for hit in hits] == [0, 0, 0, 0, 0, 6, None]
    assert (hits[5]["blob_site"], hits[5]["recurring_blobs"]) == ("A/HIS 41", ["A/ALA 1 (20.0)"])


@pytest.mark.parametrize("count", [2, 4, 10, 2000])
def test_half_of_the_crystals_may_be_hits_at_one_site(count):
    random = np.random.default_rng(count)

    def near(xyz, score):
        return xyz + random.normal(0, 0.3, 3), score * random.uniform(0.8, 1.2)

    # The others have a weak blob there, as waters would give.
    crystals = [crystal(near(POCKET, 12 if n % 2 else 1), near(BUFFER, 5)) for n in range(count)]
    found = np.array(scores(crystals))
    assert found[1::2].min() > 9
    assert found[::2].max() == 0 or count == 2


def test_crystals_without_blobs_count_unless_the_model_does_not_fit_them():
    hits = [crystal((POCKET, 20.0))] * 10
    assert scores(hits + [crystal()] * 90) == [20] * 10 + [0] * 90
    assert scores(hits + [crystal(fit="none")] * 90) == [0] * 100


def test_a_ligand_that_displaces_a_buffer_molecule_is_a_hit():
    crystals = [crystal((BUFFER, 9.0 + n / 10)) for n in range(20)]
    assert scores([*crystals, crystal((BUFFER, 25.0))]) == [0] * 20 + [25]


def test_other_models_and_cells_are_other_campaigns():
    others = [crystal((BUFFER, 9.0), model="b.pdb"), crystal((BUFFER, 9.0), edge=60.0)]
    assert scores([crystal((BUFFER, 9.0))] * 4 + others) == [0, 0, 0, 0, 9, 9]


def test_after_a_search_the_residues_tell_the_site():
    names = ("A/LYS 7", "A/SER 9", "A/GLU 30")
    blobs = [[((5.0, 8.0, 7.0 * n), 9.0, *names)] for n in range(5)]
    blobs[0].append((POCKET, 4.0, "A/LYS 7", "A/MET 50", "A/ALA 51"))
    assert scores([crystal(*own, searched=True) for own in blobs]) == [4, 0, 0, 0, 0]


def test_the_hits_lead_the_page_and_the_table():
    figures = {name: crystal((BUFFER, 20.0)) for name in "bcd"}
    figures["e"] = crystal((BUFFER, 20.0), ((-15.0, 3.0, 20.0), 6.0, "<b>/HIS 41"))
    figures["f"] = crystal((POCKET, 50.0), fit="poor")
    entries = [Entry(name=x, state=OK, outcome=JobOutcome(figures=figures[x])) for x in figures]
    rows = rows_of([(x.name, x) for x in (Entry(name="a", state=FAILED, error="no"), *entries)])
    table = list(csv.DictReader(io.StringIO(batch_csv(rows))))
    assert [row["name"] for row in table] == list("ebcdfa")
    shown = [table[0][key] for key in ("r_free", "blob_score", "blob_site", "blob_position")]
    assert shown == ["0.21", "6", "<b>/HIS 41", "(-15.0, 3.0, 20.0)"]
    page = batch_page("screen", rows)
    assert re.findall(r'<td class="label">\s*(\w)', page) == list("ebcdfa")
    assert "<b>" not in page
    assert 'data-key="r_free"' in page
    assert 'data-key="r_meas"' not in page

"""A small simulated fragment screen, through the batch."""

from jfmerge.bench.campaign import campaign_text, measure_campaign


def test_the_hit_leads_though_every_crystal_has_a_stronger_buffer_molecule(tmp_path):
    found = measure_campaign(tmp_path, 4, 1, 1, "cpu")
    hit, *others = found["rows"]
    assert (found["leading"], hit["occupancy"]) == (1, 0.5)
    assert hit["distance"] < 1.5
    assert all(row["r_free"] < 0.3 for row in others)
    assert (tmp_path / "results" / "index.html").read_text().count(" recurring</span>") == 4
    assert "1 of the first 1 have a ligand" in campaign_text(found)

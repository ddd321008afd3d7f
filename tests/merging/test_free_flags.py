"""Free flags: their share, their symmetry, and what they take from a reference."""

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jfmerge.merging.free_flags import free_flags, usable_free_flags
from jfmerge.records.merged import Reference
from jfmerge.symmetry.crystal import Crystal
from tests.helpers import clean, merge, mtz_columns, positions

P4 = Crystal("P 4", (70.0, 70.0, 60.0, 90.0, 90.0, 90.0))


def unique(crystal, d_min):
    cell, group = gemmi.UnitCell(*crystal.cell), gemmi.SpaceGroup(crystal.space_group)
    return gemmi.make_miller_array(cell, group, d_min)


def reference_of(hkl, flags):
    return Reference(
        digest="",
        name="old.mtz",
        space_group=P4.space_group,
        cell=P4.cell,
        hkl=hkl,
        intensity=np.ones(len(hkl)),
        free_flag=flags.astype(np.int32),
    )


@pytest.mark.parametrize(
    "crystal",
    [
        P4,
        Crystal("P 3", (60.0, 60.0, 80.0, 90.0, 90.0, 120.0)),
        Crystal("R 3:H", (100.0, 100.0, 90.0, 90.0, 90.0, 120.0)),
        Crystal("I 2 3", (130.0, 130.0, 130.0, 90.0, 90.0, 90.0)),
        Crystal("C 1 2 1", (90.0, 60.0, 70.0, 90.0, 90.4, 90.0)),
    ],
    ids=lambda crystal: crystal.space_group,
)
def test_a_twentieth_is_free_and_twin_mates_agree(crystal):
    hkl = unique(crystal, 1.8)
    flags, inherited = free_flags(crystal, hkl, None)
    assert inherited == 0
    assert np.bincount(flags) / len(hkl) == pytest.approx([0.05] * 20, abs=0.012)
    group = gemmi.SpaceGroup(crystal.space_group)
    laws = gemmi.find_twin_laws(gemmi.UnitCell(*crystal.cell), group, 2.0, True)
    assert laws
    for law in laws:
        mates = hkl @ np.array(law.rot) // 24
        assert_array_equal(free_flags(crystal, mates, None)[0], flags)
    assert_array_equal(free_flags(crystal, -hkl, None)[0], flags)


def test_flags_are_those_that_every_version_has_drawn():
    drawn = [2, 4, 18, 0, 11, 3, 18, 2, 14, 13, 12, 15, 1, 18, 17, 9, 11, 3, 18, 8]
    assert free_flags(P4, np.arange(-30, 30).reshape(3, 20).T, None)[0].tolist() == drawn


def test_flags_depend_on_neither_the_other_reflections_nor_the_space_group():
    hkl, few = unique(P4, 2.0), unique(P4, 3.0)[::7]
    other = Crystal("P 1", (70.2, 69.9, 60.3, 90.1, 89.9, 90.0))
    assert_array_equal(
        free_flags(other, few, None)[0], free_flags(P4, hkl, None)[0][positions(few, hkl)]
    )


@pytest.mark.parametrize(
    ("free", "work"), [(1, [0]), (0, [1]), (0, range(1, 20)), (0, range(1, 50)), (1, range(2, 21))]
)
def test_the_old_set_stays_free_and_the_new_shell_gets_its_share(free, work):
    hkl, old, random = unique(P4, 1.8), unique(P4, 2.0), np.random.default_rng(0)
    was_free = random.random(len(old)) < 0.08
    old_flags = np.where(was_free, free, random.choice(work, len(old)))
    flags, inherited = free_flags(P4, hkl, reference_of(old, old_flags))
    at = positions(old, hkl)
    assert inherited == len(old)
    assert_array_equal(flags[at] == 0, was_free)
    assert np.mean(np.delete(flags, at) == 0) == pytest.approx(0.05, abs=0.01)
    assert set(flags[at]) == set(range(20))
    if work == range(1, 20):
        assert_array_equal(flags[at], old_flags)


def test_a_gap_in_the_reference_takes_the_twin_mate_s_flag():
    hkl = unique(P4, 3.0)
    known = hkl[:, 0] > hkl[:, 1]
    old_flags = np.where(known, np.random.default_rng(0).integers(0, 20, len(hkl)), -1)
    flags, _ = free_flags(P4, hkl, reference_of(hkl, old_flags))
    mates = positions(hkl[known][:, [1, 0, 2]], hkl)
    assert_array_equal(flags[mates], old_flags[known])


@pytest.mark.parametrize("value", [-1, 0, 1])
def test_a_reference_without_a_free_set_changes_nothing(value):
    hkl = unique(P4, 4.0)
    flags, inherited = free_flags(P4, hkl, reference_of(hkl, np.full(len(hkl), value)))
    assert inherited == 0
    assert_array_equal(flags, free_flags(P4, hkl, None)[0])


def test_a_job_takes_the_flags_of_a_file_in_which_1_is_free(tmp_path):
    reflections = clean(frames=90, oscillation=1.0).reflections
    merge(reflections, tmp_path / "old", d_min=2.8)
    old = gemmi.read_mtz_file(str(tmp_path / "old" / "merged.mtz"))
    was_free = np.arange(old.nreflections) % 13 == 0
    old.column_with_label("FreeR_flag").array[:] = was_free
    old.write_to_file(str(tmp_path / "reference.mtz"))

    result = merge(reflections, tmp_path / "new", reference=tmp_path / "reference.mtz")
    new = gemmi.read_mtz_file(str(tmp_path / "new" / "merged.mtz"))
    at = positions(old.make_miller_array(), new.make_miller_array())
    assert_array_equal(mtz_columns(new)["FreeR_flag"][at] == 0, was_free)
    assert result.summary["free_set"]["inherited_flags"] == old.nreflections < new.nreflections


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda n, d: np.where(n < 2, 0, 1 + n % 19), "make 2 of"),
        (lambda n, d: n < 7, "make 7 of"),
        (lambda n, d: n % 2, "reflections free"),
        (lambda n, d: n * 7919, "make 1 of"),
        (lambda n, d: n * 0, "are the same"),
        (lambda n, d: np.where(d > 4, n % 10, 1), "lie only between"),
    ],
)
def test_a_set_on_which_r_free_cannot_rest_is_given_up(make, words):
    hkl = unique(P4, 2.0)
    flags = make(np.arange(len(hkl)), gemmi.UnitCell(*P4.cell).calculate_d_array(hkl))
    found, inherited, (notice,) = usable_free_flags(P4, hkl, reference_of(hkl, flags))
    assert inherited == 0
    assert_array_equal(found, free_flags(P4, hkl, None)[0])
    assert words in notice.message


@pytest.mark.parametrize(
    ("d_min", "period"), [(2.0, 20), (2.0, 100), (8.0, 10), (0.9, 400), (2.0, 4)]
)
def test_the_sets_that_programs_make_are_kept(d_min, period):
    hkl = unique(P4, d_min)
    given = reference_of(hkl, np.random.default_rng(0).integers(0, period, len(hkl)))
    assert usable_free_flags(P4, hkl, given)[1:] == (len(hkl), [])


def test_a_set_that_is_sound_only_beyond_the_data_is_given_up():
    hkl, ours = unique(P4, 1.5), unique(P4, 2.8)
    flags = np.arange(len(hkl)) % 20
    flags[positions(ours, hkl)] = np.arange(len(ours)) > 1
    found, _, (notice,) = usable_free_flags(P4, ours, reference_of(hkl, flags))
    assert "on the reflections in use, its flags make 2 of" in notice.message
    assert np.mean(found == 0) == pytest.approx(0.05, abs=0.015)

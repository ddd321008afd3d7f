"""Whole searches on simulated crystals, judged by gemmi's structure factors."""

from dataclasses import replace

import gemmi
import numpy as np
import pytest

from jfmerge.bench.memory import MeasuringExecutor
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.errors import InputError, TooLargeError
from jfmerge.mr.search import search
from jfmerge.pipeline.context import Executor
from jfmerge.simulation.molecules import (
    coordinates,
    make_crystal,
    measure,
    moved_to,
    structure_factors,
)
from tests.mr.crystals import (
    assert_solved,
    body_of,
    crystal_and_data,
    model_of,
    molecule,
    search_for,
)


@pytest.mark.parametrize("space_group", ["P 1", "C 1 2 1", "P 21 21 21", "R 3:H", "P 43", "I 21 3"])
def test_one_copy_is_placed_and_determines_the_space_group(device, space_group):
    crystal, data = crystal_and_data(space_group, solvent=0.5)
    outcome = search_for(data, [model_of()], device.name, copies=1)
    assert_solved(outcome, [model_of()], crystal, 1)
    assert all(other.llg < outcome.solutions[0].llg - 30 for other in outcome.solutions[1:])
    assert len(outcome.solutions) >= min(len(outcome.space_groups), 2)
    assert not outcome.in_place and outcome.translation is None
    assert outcome.bodies[0].rmsd == pytest.approx(0.5, abs=0.2)


def test_without_its_absences_every_screw_axis_is_tried():
    crystal, data = crystal_and_data("P 21 21 21", solvent=0.5)
    axial = np.count_nonzero(data.hkl, axis=1) == 1
    unmeasured = replace(data, intensity=np.where(axial, np.nan, data.intensity))
    outcome = search_for(unmeasured, [model_of()], copies=1)
    assert_solved(outcome, [model_of()], crystal, 1)
    assert len(outcome.space_groups) == 8


@pytest.mark.parametrize("header", ["P 21 21 21", "P 2 2 2"])
def test_reflections_that_should_be_absent_exclude_no_group(header):
    crystal, data = crystal_and_data("P 21 21 21", solvent=0.5)
    absent = gemmi.SpaceGroup("P 21 21 21").operations().systematic_absences(data.hkl)
    assert absent.sum() > 10
    spoilt = np.where(absent, 2 * data.intensity.mean(), data.intensity)
    outcome = search_for(replace(data, space_group=header, intensity=spoilt), [model_of()])
    assert_solved(outcome, [model_of()], crystal, 1)


def test_the_number_of_copies_is_found_with_the_same_bits_on_any_number_of_workers(device):
    crystal, data = crystal_and_data("P 1 21 1", copies=3)
    one, three = (search_for(data, [model_of()], device.name, workers=n) for n in (1, 3))
    assert_solved(one, [model_of()], crystal, 3)
    assert one.rounds == three.rounds
    for own, other in zip(one.solutions[0].copies, three.solutions[0].copies, strict=True):
        assert (own.translation == other.translation).all()
    assert sum(row.probability for row in one.content) == pytest.approx(1)


def test_both_devices_find_the_same(gpu):
    _, data = crystal_and_data("P 1 21 1", copies=3)
    cpu, card = (search_for(data, [model_of()], name).solutions[0] for name in ("cpu", gpu.name))
    assert card.llg == pytest.approx(cpu.llg, rel=0.005)
    assert sorted(c.gain for c in card.copies) == pytest.approx(
        sorted(c.gain for c in cpu.copies), rel=0.02
    )


def test_two_components_are_placed_and_a_missing_one_makes_it_partial():
    crystal, data = crystal_and_data("P 1 21 1", seeds=(0, 1), d_min=2.6)
    models = [model_of(0), model_of(1)]
    assert_solved(search_for(data, models, copies=1), models, crystal, 2)
    outcome = search_for(data, [model_of(0), model_of(2)], copies=1)
    assert outcome.verdict == "partial" and "model 1 was not found" in outcome.reason
    assert [copy.body for copy in outcome.solutions[0].copies] == [0]


def test_a_tncs_pair_is_placed_together_and_a_wrong_model_is_not(device):
    crystal, data = crystal_and_data("P 1 21 1", copies=2, translation=(0.5, 0.13, 0.08), d_min=2.6)
    outcome = search_for(data, [model_of()], device.name)
    assert_solved(outcome, [model_of()], crystal, 2)
    assert outcome.rounds[0].copy == 2
    folded = np.abs((np.array(outcome.translation) + 0.5) % 1 - 0.5)
    assert folded == pytest.approx((0.5, 0.13, 0.08), abs=0.01)
    assert search_for(data, [model_of(3)], device.name).verdict == "not solved"


def test_an_unrelated_model_is_no_solution():
    outcome = search_for(crystal_and_data("C 1 2 1", solvent=0.5)[1], [model_of(4)])
    assert outcome.verdict == "not solved"
    assert f"has TFZ {outcome.solutions[0].tfz:.1f} and LLG" in outcome.reason
    assert len(outcome.solutions) == 5


@pytest.mark.parametrize("indexing", [np.eye(3, dtype=np.int32), np.diag([-1, 1, -1])])
def test_a_model_of_the_same_crystal_form_is_tried_in_place(indexing):
    crystal, data = crystal_and_data("P 43", solvent=0.5)
    data = replace(data, hkl=(data.hkl @ indexing).astype(np.int32))
    outcome = search_for(data, [crystal], crystal=("P 43", crystal.cell.parameters))
    assert (outcome.verdict, outcome.in_place, len(outcome.rounds)) == ("solved", True, 1)
    (copy,) = outcome.solutions[0].copies
    xyz = coordinates(crystal)
    assert np.abs(xyz @ copy.rotation.T + copy.translation - xyz @ indexing).max() < 0.2


def test_a_model_with_the_cell_but_another_place_is_searched_for():
    crystal, data = crystal_and_data("P 43", solvent=0.5)
    outcome = search_for(data, [model_of()], crystal=("P 43", crystal.cell.parameters), copies=1)
    assert_solved(outcome, [model_of()], crystal, 1)
    assert not outcome.in_place


def test_a_model_that_fits_but_does_not_pack_is_partial():
    crystal, data = crystal_and_data("P 21 21 21", solvent=0.5)
    # Part of a symmetry mate explains the data as well as the molecule itself does.
    xyz, mate = coordinates(crystal), gemmi.Op("-x+1/2,-y,z+1/2").float_seitz()
    fractions = (
        xyz @ np.array(crystal.cell.frac.mat).T @ np.array(mate)[:3, :3].T + np.array(mate)[:3, 3]
    )
    part = moved_to(crystal, fractions @ np.array(crystal.cell.orth.mat).T)[0][0]
    del part[12:]
    model = crystal.clone()
    model[0].add_chain(part, unique_name=True)
    outcome = search_for(data, [model])
    assert outcome.verdict == "partial" and "clash with other molecules" in outcome.reason


def test_a_wrong_named_group_is_not_solved():
    _, data = crystal_and_data("P 43", solvent=0.5)
    outcome = search_for(data, [model_of(error=0.2)], groups=["P 41"], copies=1)
    assert outcome.verdict == "partial" and "much better in P 43" in outcome.reason


def test_a_helix_that_lies_on_another_molecule_does_not_solve_its_model():
    crystal = make_crystal([molecule(1, 80), molecule(21, 30)], "P 1 21 1")
    data, facts = measure(crystal, 2.0), {"groups": ["P 1 21 1"], "copies": 1}
    right = [model_of(1, 80, 0.3), model_of(21, 30, 0.7)]
    assert_solved(search_for(data, right, **facts), right, crystal, 2)
    outcome = search_for(data, [right[0], model_of(41, 30, 0.1)], **facts)
    assert outcome.verdict == "partial" and "side chains of model 1 do not fit" in outcome.reason


def test_a_model_without_side_chains_fills_as_much_as_its_protein():
    _, data = crystal_and_data("P 21 21 21", solvent=0.5)
    bare = model_of().clone()
    bare[0][0].trim_to_alanine()
    whole, own = (search_for(data, [model], copies=1) for model in (model_of(), bare))
    assert own.verdict == "solved"
    assert own.content[0].solvent == pytest.approx(whole.content[0].solvent, abs=0.1)


def test_a_short_model_is_solved_with_a_caution():
    _, data = crystal_and_data("P 1 21 1", residues=25)
    outcome = search_for(data, [model_of(residues=25)], copies=1)
    assert outcome.verdict == "solved" and "Check model 0 in the map" in outcome.reason


def test_a_twin_is_named_and_is_not_solved_in_the_higher_group():
    crystal, data = crystal_and_data("P 43", solvent=0.5)
    mate = np.abs(structure_factors(crystal, (data.hkl * [-1, 1, -1]).astype(np.int32))) ** 2
    twin = replace(data, intensity=(data.intensity + mate) / 2)
    own = search_for(twin, [model_of(error=0.2)], groups=["P 43"], copies=1)
    assert own.solutions[0].space_group == "P 43" and "look twinned" in own.reason
    unique = np.abs(data.hkl[:, 0]) >= np.abs(data.hkl[:, 1])
    columns = {name: getattr(twin, name)[unique] for name in ("hkl", "intensity", "sigma")}
    half = model_of(error=0.2)
    del half[0][0][28:]
    higher = search_for(
        replace(twin, space_group="P 4 2 2", **columns), [half], groups=["P 43 2 2"]
    )
    assert higher.verdict != "solved" and "look twinned" in higher.reason


def test_what_cannot_be_searched_is_refused_by_name():
    _, data = crystal_and_data("P 21 21 21", solvent=0.5)
    with pytest.raises(InputError, match=r"3 × model 0: too large for the cell"):
        search_for(data, [model_of()], copies=3)
    strayed = coordinates(model_of())
    strayed[7] = 9999
    with pytest.raises(InputError, match=r"an atom lies \d+ Å from the middle"):
        search_for(data, [moved_to(model_of(), strayed)])
    with pytest.raises(InputError, match="mirror or a centre"):
        search_for(replace(data, space_group="P m m m"), [model_of()])
    with pytest.raises(InputError, match=r"needs 100 reflections .* above zero"):
        search_for(replace(data, intensity=0 * data.intensity), [model_of()])


def test_a_grid_too_large_for_the_device_is_refused_with_its_size(device):
    _, data = crystal_and_data("P 21 21 21", solvent=0.5)
    executor = Executor(device.name, Claimant("job", Limits(memory_limit=3 << 20)))
    with pytest.raises(TooLargeError, match=r"needs .* MiB.* \d+ × \d+ × \d+ points"):
        search(data, None, [body_of(model_of())], executor.blocks, device.name)


def test_no_step_takes_more_than_it_declares(device):
    _, data = crystal_and_data("P 1 21 1", copies=3)
    peaks, bodies = {}, [body_of(model_of(), copies=2)]
    search_for(data, [model_of()], device.name, copies=2)
    search(
        data,
        None,
        bodies,
        MeasuringExecutor(device.name, Claimant("job"), peaks).blocks,
        device.name,
    )
    assert len(peaks) > 8
    assert not {step: calls for step, calls in peaks.items() if any(d < m for d, m in calls)}

"""Whole refinements of small crystals whose content is known."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import gemmi
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from jfmerge.bench.memory import MeasuringExecutor
from jfmerge.bench.refinement import measure_refinements, phased_by_gemmi, refinements_text
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.compute.hardware import get_device
from jfmerge.errors import InputError, TooLargeError
from jfmerge.formats.exports.mtz import write_measured_mtz
from jfmerge.formats.models.whole import whole_structure, write_whole_model
from jfmerge.pipeline.context import Executor
from jfmerge.records.refinement import WATER
from jfmerge.refinement.refine import _best_stage, _Stage, refine
from jfmerge.refinement.restraints import restraints_of
from jfmerge.refinement.rigid import bodies_of
from jfmerge.simulation.molecules import measure
from tests.refinement.crystals import (
    loose_atoms,
    measured,
    protein,
    shaken,
    with_atoms,
    with_waters,
)


def refined(device, observed, model, **options):
    return refine(device, observed, model, restraints_of(model), **options)


@cache
def usual(name):
    return refined(get_device(name), measured(protein(), 2.2), shaken(protein()))


def error_of(model, truth):
    """The r.m.s. distance in Å, apart from a shift of all atoms, which a polar group allows."""
    offsets = model.atoms.xyz[: len(truth.atoms)] - truth.atoms.xyz
    return np.sqrt(((offsets - offsets.mean(axis=0)) ** 2).sum(axis=1).mean())


def test_a_shaken_model_returns_to_the_truth(device):
    found, truth = usual(device.name), protein()
    first, last = found.cycles[0], found.cycles[found.kept]
    assert [cycle.step for cycle in found.cycles[:3]] == ["start", "rigid body", "restrained"]
    assert last.r_free < 0.55 * first.r_free and last.r_free == found.phased.r_free
    assert last.rms_bonds < 0.02 and found.inverted_centres == 0
    assert error_of(found.model, truth) < 0.12
    b_factors = found.model.atoms.b_factor[: len(truth.atoms)]
    assert np.corrcoef(b_factors, truth.atoms.b_factor)[0, 1] > 0.8
    assert found.fits and found.twin_law is None


def test_r_and_the_maps_agree_with_gemmis(device):
    found = usual(device.name)
    ours, theirs = found.phased, phased_by_gemmi(found.phased.observed, found.model.structure())
    assert ours.r_work == pytest.approx(theirs.r_work, abs=0.015)
    assert np.abs(ours.best_map - theirs.best_map).sum() < 0.1 * np.abs(theirs.best_map).sum()


def test_free_reflections_move_nothing(device):
    observed = measured(protein(), 2.2)
    factors = np.where(observed.free_flag == 0, 1.02, 1)
    other = replace(
        observed, amplitude=observed.amplitude * factors, sigma=observed.sigma / factors
    )
    found, expected = refined(device, other, shaken(protein())), usual(device.name)
    assert [cycle.r_work for cycle in found.cycles] == [cycle.r_work for cycle in expected.cycles]
    assert found.cycles[-1].r_free != expected.cycles[-1].r_free


def test_each_chain_comes_back_from_far_away_with_its_waters(device):
    truth = protein("P 21 21 21", 2)
    truth = with_waters(truth, loose_atoms(truth.atoms.xyz[-1:] + 1.8))
    body, xyz = bodies_of(truth), truth.atoms.xyz.copy()
    assert body[0] == 0 and body[-2] == body[-1] == 1
    for own, sign in ((body == 0, 1), (body == 1, -1)):
        centre, turn = xyz[own].mean(axis=0), Rotation.from_rotvec([4, 0, 4 * sign], degrees=True)
        xyz[own] = turn.apply(xyz[own] - centre) + centre + (1.2 * sign, 1.2, 0)
    found = refined(device, measured(truth, 3.2), with_atoms(truth, xyz=xyz), waters=False)
    assert found.cycles[0].r_work > 0.4 and found.cycles[1].r_work < 0.12
    assert error_of(found.model, truth) < 0.2 and (found.model.kind == WATER).sum() == 1


@pytest.mark.parametrize("fraction", [0.2, 0.5])
def test_a_twin_is_refined_against_its_law(device, fraction, tmp_path):
    found = refined(device, measured(protein(), 2.2, ("-h,-k,l", fraction)), shaken(protein()))
    assert found.twin_law in ("-h,-k,l", "h+k,-h,l", "-k,h+k,l")
    assert found.twin_fraction == pytest.approx(fraction, abs=0.04)
    assert found.phased.r_free < 0.11
    write_whole_model(tmp_path / "twin", whole_structure(found.model), found)
    share = f"{found.twin_fraction:.3f}"
    table = gemmi.cif.read(str(tmp_path / "twin.cif"))[0].find(
        "_pdbx_reflns_twin.", ["operator", "fraction"]
    )
    assert [table[1].str(0), table[1].str(1)] == [found.twin_law, share]
    remarks = f"OPERATOR : {found.twin_law.upper()} REMARK 3 TWIN FRACTION : {share}"
    assert remarks in " ".join((tmp_path / "twin.pdb").read_text().split())
    true, best = usual(device.name).phased.best_map, found.phased.best_map
    assert np.corrcoef(np.abs(true), np.abs(best))[0, 1] > 0.97


def test_a_wrong_model_does_not_fit_and_is_no_twin(device):
    xyz = protein().atoms.xyz
    turned = Rotation.from_rotvec([1, 1, 0]).apply(xyz - xyz.mean(axis=0)) + xyz.mean(axis=0) + 5
    observed = measured(protein(), 2.5)
    for flags in (observed.free_flag // 3, np.ones_like(observed.free_flag)):
        found = refined(
            device, replace(observed, free_flag=flags), with_atoms(protein(), xyz=turned)
        )
        assert not found.fits and found.correlation < 0.2 and found.twin_law is None
    assert found.phased.r_free is None and found.kept == len(found.cycles) - 1


def test_a_start_that_is_better_is_kept_unless_r_free_is_biased(device):
    """The working set is that of another structure, and the free set that of the start."""
    start, other = measured(protein(), 2.5), measured(shaken(protein(), 0.5), 2.5)
    other = other.amplitude * start.amplitude.mean() / other.amplitude.mean()
    observed = replace(start, amplitude=np.where(start.free_flag == 0, start.amplitude, other))
    found = refined(device, observed, protein())
    assert found.kept < 2 and found.phased.r_free < found.cycles[-1].r_free
    assert error_of(found.model, protein()) < 0.1
    biased = refined(device, observed, protein(), is_r_free_biased=True)
    assert biased.kept == len(biased.cycles) - 1 and biased.phased.r_free > found.phased.r_free


@pytest.mark.parametrize(
    ("r_free", "kept"),
    [
        ([0.25, 0.25, 0.240, 0.245], 3),
        ([0.25, 0.25, 0.245, 0.249, 0.251], 3),
        ([0.25, 0.251, 0.252, 0.251], 0),
        ([0.30, 0.30, 0.22, 0.23, 0.26], 3),
    ],
)
def test_the_latest_good_model_is_kept_and_none_worse_than_the_start(r_free, kept):
    deviations = SimpleNamespace(bonds=0.01, inverted=0)
    stages = [
        _Stage("restrained", None, SimpleNamespace(r_free=each, deviations=deviations))
        for each in r_free
    ]
    assert _best_stage(stages, 100) == kept


def test_no_step_takes_more_than_it_declares_and_admission_changes_no_bit(device):
    observed, peaks = measured(protein(), 2.2), {}
    executor = MeasuringExecutor(device.name, Claimant("job"), peaks)
    found = refined(device, observed, shaken(protein()), blocks=executor.blocks)
    assert np.array_equal(found.model.atoms.xyz, usual(device.name).model.atoms.xyz)
    assert len(peaks) == 7
    assert not {step: calls for step, calls in peaks.items() if any(d < m for d, m in calls)}


def test_what_cannot_be_refined_is_refused(device):
    observed, model = measured(protein(), 2.5), protein()
    with pytest.raises(InputError, match="too few"):
        refined(device, observed.only(np.arange(30)), model)
    with pytest.raises(InputError, match="no atoms that scatter"):
        refined(device, observed, with_atoms(model, occupancy=0 * model.atoms.occupancy))
    executor = Executor(device.name, Claimant("job", Limits(memory_limit=3 << 20)))
    with pytest.raises(TooLargeError, match=r"needs .* MiB.* \d+ × \d+ × \d+ points"):
        refined(device, observed, model, blocks=executor.blocks)


def test_the_benchmark_checks_the_written_files_with_gemmi(tmp_path, monkeypatch):
    monkeypatch.delenv("CLIBD_MON", raising=False)
    write_measured_mtz(tmp_path / "data.mtz", measure(protein().structure(), 2.5))
    shaken(protein()).structure().write_pdb(str(tmp_path / "model.pdb"))
    found = measure_refinements([tmp_path], 1, "cpu")
    (job,) = found["jobs"]
    assert job["r_free"] < job["start_r_free"] and job["servalcat"] is None
    assert job["gemmi_r_free"] == pytest.approx(job["r_free"], abs=0.02)
    assert f"{job['r_free']:.3f}" in refinements_text(found)

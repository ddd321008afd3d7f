"""Waters, blobs and anomalous peaks in crystals whose content is known."""

import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from xml.etree import ElementTree

import gemmi
import numpy as np
import pytest

from jfmerge.bench.refinement import phased_by_gemmi
from jfmerge.formats.models.whole import read_whole_model
from jfmerge.records.merged import Amplitudes
from jfmerge.records.refinement import OTHER, POLYMER, WATER
from jfmerge.records.search import Atoms
from jfmerge.refinement.blobs import find_blobs, finding_bytes
from jfmerge.refinement.maps import working_coefficients
from jfmerge.refinement.peaks import anomalous_coefficients, anomalous_peaks
from jfmerge.refinement.surroundings import Lattice
from jfmerge.refinement.waters import revise_waters, revising_bytes
from jfmerge.report.blob_pictures import blob_picture
from jfmerge.simulation.campaign import Campaign
from jfmerge.simulation.molecules import structure_factors

campaign = cache(lambda: Campaign("C 1 2 1", 50, seed=3))


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    """A protein with waters and a ligand."""
    path = tmp_path_factory.mktemp("truth") / "true.pdb"
    campaign().soak(0, 1.0, d_min=4.0).structure.write_pdb(str(path))
    model = read_whole_model(path)
    return model.only(model.atoms.residue_name != "ESA")


def measured(truth, d_min=1.9):
    structure, random = truth.structure(), np.random.default_rng(0)
    hkl = np.array(gemmi.make_miller_array(structure.cell, structure.find_spacegroup(), d_min))
    true = np.abs(structure_factors(structure, hkl))
    sigma = np.hypot(0.05 * true, 0.1 * true.mean())
    return Amplitudes(
        space_group=truth.space_group,
        cell=truth.cell,
        wavelength=1.0,
        hkl=hkl,
        amplitude=np.abs(true + sigma * random.normal(size=len(hkl))),
        sigma=sigma,
        free_flag=random.integers(0, 20, len(hkl), np.uint8),
    )


def refined(model, observed):
    return SimpleNamespace(model=model, phased=phased_by_gemmi(observed, model.structure()))


def revised(device, model, observed):
    return revise_waters(device, model, working_coefficients(refined(model, observed).phased))


def of_kind(model, kind):
    return model.atoms.xyz[model.kind == kind]


def gaps(model, points, atoms):
    """Returns the distance from each point to the nearest copy of any of the atoms."""
    lattice = Lattice(model.space_group, model.cell)
    return np.array(
        [np.linalg.norm(lattice.offsets(atoms, np.array(x)), axis=2).min() for x in points]
    )


def with_waters(model, xyz, occupancy=1.0):
    some = model.only(np.full(len(xyz), np.flatnonzero(model.kind == WATER)[0]))
    numbers = np.arange(900, 900 + len(xyz), dtype=np.int32)
    new = replace(some.atoms, xyz=xyz, number=numbers, occupancy=np.full(len(xyz), occupancy))
    return replace(
        model,
        atoms=Atoms.joined([model.atoms, new]),
        conformer=np.append(model.conformer, some.conformer),
        kind=np.append(model.kind, some.kind),
    )


def test_true_waters_are_added_but_none_in_the_ligand(device, truth):
    observed, model = measured(truth), truth.only(truth.kind == POLYMER)
    model = revised(device, revised(device, model, observed), observed)
    found, true = of_kind(model, WATER), of_kind(truth, WATER)
    assert gaps(model, found, true).max() < 0.8
    assert len(found) > 0.7 * len(true)
    assert gaps(model, found, of_kind(truth, OTHER)).min() > 2.3
    assert np.array_equal(model.atoms.xyz[: -len(found)], of_kind(truth, POLYMER))
    # Each lies beside the model itself, and has a name of its own.
    apart = np.linalg.norm(found[:, None] - model.atoms.xyz, axis=2)
    assert np.sort(apart, axis=1)[:, 1].max() < 3.6
    assert model.atoms.residues()[-1] + 1 == len(
        set(zip(model.atoms.chain, model.atoms.number, strict=True))
    )


def test_a_water_without_density_goes_and_one_on_an_axis_comes(device, truth):
    # The twofold axis is y.
    axis = np.linspace(0, truth.cell[1], 200)[:, None] * [0, 1, 0]
    axis = np.vstack([axis, axis + np.array(gemmi.UnitCell(*truth.cell).orth.mat)[:, 2] / 2])
    polar = truth.atoms.xyz[truth.atoms.element != 6]
    fit = np.abs(gaps(truth, axis, polar) - 2.9) + (gaps(truth, axis, truth.atoms.xyz) < 2.7)
    fit += gaps(truth, axis, truth.atoms.xyz[truth.atoms.element == 6]) < 3.3
    on_axis = axis[[fit.argmin()]]
    anywhere = np.random.default_rng(0).uniform(0, 40, (50, 3))
    empty = anywhere[gaps(truth, anywhere, truth.atoms.xyz) > 4][:2]
    model = revised(device, with_waters(truth, empty), measured(with_waters(truth, on_axis, 0.5)))
    assert len(model.kind) == len(truth.kind) + 1
    assert gaps(model, model.atoms.xyz[-1:], on_axis) < 0.4
    images = Lattice(model.space_group, model.cell).offsets(
        model.atoms.xyz[-1:], model.atoms.xyz[-1]
    )
    assert np.count_nonzero(np.linalg.norm(images, axis=2) < 1e-6) == 2
    assert model.atoms.occupancy[-1] == 0.5


@pytest.mark.parametrize("d_min", [1.4, 3.3])
def test_the_ligand_leads_whether_or_not_the_model_has_the_waters(device, truth, d_min):
    observed, ligand = measured(truth, d_min), of_kind(truth, OTHER)
    for kept in (truth.kind == POLYMER, truth.kind != OTHER):
        first, *others = find_blobs(device, refined(truth.only(kept), observed))
        assert gaps(truth, [first.position], ligand) < 1.5
        assert np.linalg.norm(of_kind(truth, POLYMER) - first.position, axis=1).min() < 6
        assert first.score > 2 * max((blob.score for blob in others), default=0)
        assert first.remark is None
    assert all(blob.score < 5 for blob in find_blobs(device, refined(truth, observed)))


def test_a_ligand_is_found_and_drawn_with_waters_in_it(device, truth):
    ligand = of_kind(truth, OTHER)
    model = with_waters(truth.only(truth.kind != OTHER), ligand[[0, 3, 7]])
    model = replace(model, atoms=replace(model.atoms, chain=np.full(len(model.kind), "<A>")))
    blob = find_blobs(device, refined(model, measured(truth)))[0]
    assert gaps(truth, [blob.position], ligand) < 1.5
    assert blob.waters >= 3
    near = gaps(truth, of_kind(truth, POLYMER), ligand) < 4.5
    touching = set(truth.atoms.number[truth.kind == POLYMER][near])
    assert {int(name.split()[-1]) for name in blob.residues[:2]} <= touching
    picture = ElementTree.fromstring(blob_picture(blob))
    assert {text.text for text in picture.iter("text")} & set(blob.residues)
    meshes = [path.get("d") for path in picture.iter("path") if path.get("stroke") == "#1a8a3a"]
    assert 500 < len(re.findall("M", "".join(meshes))) < 5000


def test_a_missing_loop_and_a_turned_side_chain_rank_below_the_ligand(device, truth):
    atoms = truth.atoms
    side = np.flatnonzero(
        (atoms.residue_name == "ARG") & ~np.isin(atoms.name, ["N", "CA", "C", "O", "CB"])
    )
    side = side[atoms.number[side] == atoms.number[side[atoms.name[side] == "CZ"][0]]]
    xyz = atoms.xyz.copy()
    xyz[side] += np.arange(1, 5)[:, None] * [0.5, 0.5, 0.0]
    loop = np.isin(atoms.number, [24, 25, 26]) & (truth.kind == POLYMER)
    model = replace(truth, atoms=replace(atoms, xyz=xyz)).only(~loop & (truth.kind != OTHER))
    blobs = find_blobs(device, refined(model, measured(truth)))
    assert gaps(truth, [blobs[0].position], of_kind(truth, OTHER)) < 1.5
    largest = max(blobs, key=lambda blob: blob.volume)
    assert gaps(truth, [largest.position], atoms.xyz[loop]) < 1.5
    assert largest.remark == "continues a chain"


def test_a_weak_ligand_leads_in_spite_of_errors_at_low_resolution(device, truth):
    occupancy = np.where(truth.kind == OTHER, 0.7, truth.atoms.occupancy)
    observed = measured(replace(truth, atoms=replace(truth.atoms, occupancy=occupancy)), 2.2)
    low = gemmi.UnitCell(*truth.cell).calculate_d_array(observed.hkl) > 8
    for seed in range(4):
        errors = np.exp(np.random.default_rng(seed).normal(0, 0.3, len(low)) * low)
        spoilt = replace(observed, amplitude=observed.amplitude * errors)
        first, second, *_ = find_blobs(device, refined(truth.only(truth.kind == POLYMER), spoilt))
        assert gaps(truth, [first.position], of_kind(truth, OTHER)) < 1.5
        assert first.score > 2 * second.score


def test_a_flat_map_has_no_blobs_and_gives_no_waters(device, truth):
    found = refined(truth, measured(truth, 2.5))
    flat = replace(
        found.phased,
        observed=replace(found.phased.observed, amplitude=np.abs(found.phased.calculated)),
        figure_of_merit=np.ones_like(found.phased.figure_of_merit),
        difference_map=0 * found.phased.difference_map,
    )
    dry = truth.only(truth.kind != WATER)
    assert find_blobs(device, SimpleNamespace(model=dry, phased=flat)) == []
    assert len(revise_waters(device, dry, working_coefficients(flat)).kind) == len(dry.kind)


def test_free_reflections_place_nothing(device, truth):
    found = refined(truth.only(truth.kind == POLYMER), measured(truth, 2.5))
    free = found.phased.observed.free_flag == 0
    columns = "best_map", "difference_map", "calculated", "figure_of_merit"
    spoilt = {x: getattr(found.phased, x) + 1e3 * free for x in columns}
    other = SimpleNamespace(model=found.model, phased=replace(found.phased, **spoilt))
    first, second = ([blob.summary() for blob in find_blobs(device, x)] for x in (found, other))
    assert first == second != []


def with_anomalous(truth):
    """Returns a refined model whose sulfur scatters anomalously, by direct summation."""
    observed, sulfur = measured(truth, 2.2), truth.atoms.xyz[truth.atoms.element == 16]
    images = Lattice(truth.space_group, truth.cell).images(sulfur).reshape(-1, 3)
    normal = structure_factors(truth.structure(), observed.hkl)
    waves = np.exp(2j * np.pi * observed.hkl @ images.T).sum(axis=1)
    plus, minus = np.abs(normal + 0.5j * waves), np.abs(normal.conj() + 0.5j * waves.conj())
    delta = plus - minus + np.random.default_rng(0).normal(0, 2.0, len(plus))
    delta[::9], delta[1] = np.nan, 1e4
    observed = replace(observed, anomalous=delta, anomalous_sigma=np.full(len(plus), 2.0))
    return refined(truth, observed), sulfur


def test_the_anomalous_peaks_are_the_sulfurs(device, truth):
    found, sulfur = with_anomalous(truth)
    peaks = [
        peak
        for peak in anomalous_peaks(device, found, anomalous_coefficients(found.phased))
        if peak.height > 5
    ]
    assert len(peaks) == len(sulfur) > 0
    assert all(peak.atom == f"{peak.residues[0]} SD" and peak.distance < 0.4 for peak in peaks)
    assert max(np.linalg.norm(sulfur - peak.position, axis=1).min() for peak in peaks) < 0.4
    assert np.isfinite(anomalous_coefficients(found.phased)).all()
    without = refined(truth, measured(truth, 4.0))
    assert (anomalous_coefficients(without.phased), anomalous_peaks(device, without, None)) == (
        None,
        [],
    )


@pytest.mark.parametrize(("d_min", "residues"), [(1.5, 99), (3.0, 35)])
def test_no_search_takes_more_memory_than_it_declares(device, truth, d_min, residues):
    model = truth.only((truth.kind != OTHER) & (truth.atoms.number <= residues))
    found = refined(model, measured(truth, d_min))
    coefficients = working_coefficients(found.phased)
    for declared, work in (
        (finding_bytes(device, found), lambda: find_blobs(device, found)),
        (
            revising_bytes(device, found.model, d_min, len(coefficients.hkl)),
            lambda: revise_waters(device, found.model, coefficients),
        ),
    ):
        work()
        with device.memory.measuring() as peak:
            work()
            assert peak() <= declared

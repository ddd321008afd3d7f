"""Building the placed model from a solution, and its map coefficients."""

from dataclasses import replace

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree

from jfmerge.formats.models.coordinates import read_model
from jfmerge.formats.models.whole import whole_model
from jfmerge.merging.observed import observed_amplitudes
from jfmerge.mr.assembly import assemble
from jfmerge.mr.models import search_model
from jfmerge.mr.phasing import phase
from jfmerge.records.search import AlignedErrors
from jfmerge.simulation.molecules import (
    coordinates,
    make_crystal,
    measure,
    structure_factors,
    turned,
    with_errors,
)
from tests.mr.cases import (
    alphas,
    block_errors,
    copy_onto,
    crystal,
    distances_to_crystal,
    molecule,
    saved,
    solution_of,
)


def scattered(truth, xyz, number):
    """By a symmetry operation and a lattice translation that depend on the number."""
    operations, axes = list(truth.find_spacegroup().operations()), np.array(truth.cell.orth.mat)
    motion = np.array(operations[number % len(operations)].float_seitz())
    fractions = xyz @ np.linalg.inv(axes).T @ motion[:3, :3].T + motion[:3, 3]
    return (fractions + np.random.default_rng(number).integers(-3, 4, 3)) @ axes.T


def test_the_simulated_crystal_is_packed_without_clashes_and_its_residues_are_left_handed():
    truth = crystal("C 1 2 1", 2)
    near = gemmi.NeighborSearch(truth[0], truth.cell, 5).populate()
    found = gemmi.ContactSearch(4.0).find_contacts(near)
    between = [
        c.dist for c in found if c.image_idx or c.partner1.chain.name != c.partner2.chain.name
    ]
    assert min(between) > 2.8
    for residue in truth[0][0]:
        n, c, cb = (
            (residue[name][0].pos - residue["CA"][0].pos).tolist() for name in ("N", "C", "CB")
        )
        assert np.linalg.det([n, c, cb]) > 2


@pytest.mark.parametrize("in_place", [False, True])
def test_scattered_domains_become_whole_chains_that_touch(tmp_path, in_place):
    hinged = molecule(60, 2)
    truth = make_crystal([hinged], "P 31", copies=2, solvent=0.75)
    pae = AlignedErrors(name="pae", matrix=block_errors(30, 30))
    model = search_model(read_model(saved(turned(hinged), tmp_path / "m.pdb")), 0, None, pae, None)
    chains = coordinates(truth).reshape(2, -1, 3)
    copies = [
        copy_onto(model.bodies[body], scattered(truth, own, n), b_shift=10.0 * body)
        for n, (chain, body) in enumerate([(0, 1), (1, 0), (0, 0), (1, 1)])
        for own in [chains[chain][model.domain == body]]
    ]
    atoms = assemble([model], solution_of("P 31", copies), truth.cell.parameters, in_place)
    structure = atoms.structure("P 31", truth.cell.parameters)

    assert [(chain.name, len(chain)) for chain in structure[0]] == [("A", 60), ("B", 60)]
    assert distances_to_crystal(alphas(structure), truth).max() < 0.01
    first, second = alphas(structure).reshape(2, -1, 3)
    assert_allclose(np.linalg.norm(np.diff([first, second], axis=1), axis=2), 3.8, atol=0.1)
    assert 2.8 < KDTree(first).query(second)[0].min() < 10
    assert_allclose(atoms.b_factor, np.tile(model.atoms.b_factor + 10 * model.domain, 2))
    found = atoms.xyz[: len(model.atoms)][model.domain == 1]
    given = model.bodies[1].xyz @ copies[0].rotation.T + copies[0].translation
    assert np.allclose(found, given) == in_place


@pytest.fixture(scope="module")
def observed():
    data = measure(crystal("P 43 21 2"), 2.2, noise=0.02, header="P 4 2 2")
    s = data.hkl @ np.array(crystal("P 43 21 2").cell.frac.mat)
    factor = 50 * np.exp(-(s**2) @ [10, 10, 25] / 2)
    data = replace(data, intensity=factor * data.intensity, sigma=factor * data.sigma)
    return observed_amplitudes(data, "P 43 21 2", (np.arange(len(s)) % 10).astype(np.uint8))


def atoms_of(structure):
    return whole_model(structure.clone(), 0).atoms


def test_the_true_model_fits_through_solvent_and_anisotropy(observed):
    truth = crystal("P 43 21 2")
    phased = phase(observed, atoms_of(truth))
    assert not truth.find_spacegroup().operations().systematic_absences(observed.hkl).any()
    assert max(phased.r_work, phased.r_free) < 0.08
    assert phased.k_solvent == pytest.approx(0.35, abs=0.05)
    assert np.abs(phased.difference_map).mean() < 0.1 * np.abs(phased.best_map).mean()


def test_the_solvent_does_not_stand_in_for_missing_atoms(observed):
    trace = crystal("P 43 21 2").clone()
    gemmi.Selection("/*/*/*/CA").remove_not_selected(trace)
    phased = phase(observed, atoms_of(trace))
    assert 0 <= phased.k_solvent <= 0.6 and 10 <= phased.b_solvent <= 300


def test_the_figure_of_merit_is_the_cosine_of_the_phase_error(observed):
    truth = crystal("P 43 21 2")
    phased = phase(observed, atoms_of(with_errors(truth, 0.9)))
    true = observed.amplitude * np.exp(1j * np.angle(structure_factors(truth, observed.hkl)))
    cosine = np.cos(np.angle(phased.calculated / true))
    assert phased.figure_of_merit.mean() == pytest.approx(cosine.mean(), abs=0.06)
    assert cosine.mean() < 0.75

    def agreement(factors):
        return np.vdot(factors, true).real / np.linalg.norm(factors)

    assert agreement(phased.best_map) > agreement(phased.calculated)
    assert agreement(phased.difference_map) > 0

"""The kernels that work on the sample, against the same formulas in NumPy."""

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.symmetry.ambiguity import pair_sweeps
from jfmerge.symmetry.holohedry import cosets
from jfmerge.symmetry.lattice import Lattice
from jfmerge.symmetry.laue import score_rotations
from jfmerge.symmetry.normalisation import normalise_sample
from jfmerge.symmetry.sample import Sample, locate_sample

SWEEPS = 5


@pytest.fixture(
    scope="module",
    params=[
        ("P 1", (31, 37, 43, 80, 101, 107)),
        ("C 2 2 2", (40, 60, 35, 90, 90, 90)),
        ("P 3", (40, 40.3, 45, 90, 90, 120)),
        ("I 2 3", (55, 55, 55, 90, 90, 90)),
    ],
    ids=lambda case: case[0],
)
def located(request):
    """Random indices, some of them forbidden, with intensities that have the group's symmetry."""
    group, cell = gemmi.SpaceGroup(request.param[0]), request.param[1]
    random = np.random.default_rng(0)
    hkl = random.integers(-7, 8, (5000, 3), np.int32)
    hkl = hkl[hkl.any(axis=1)]
    reduced = hkl.copy()
    group.switch_to_asu(reduced)
    true = random.exponential(size=(61, 61, 61))[tuple(reduced.T)]
    sweep = random.integers(0, SWEEPS, len(hkl))
    true *= 100 * (1 + sweep) * np.exp(-30 * gemmi.UnitCell(*cell).calculate_1_d2_array(hkl))
    v0, v1 = np.full(len(hkl), 50.0), np.ones(len(hkl))
    sample = Sample(hkl.astype(float), sweep, random.normal(true, np.sqrt(v0 + true)), v0, v1)
    return locate_sample(sample, SWEEPS, Lattice.of(cell, group))


def normalised(fulls, expected):
    noise = (fulls.v0 + fulls.v1 * expected) / expected**2
    reach = 4 * np.sqrt(noise)
    return np.clip(fulls.intensity / expected, -reach - 1, reach + 6), noise


def test_orbit_place_and_sign_give_back_each_allowed_index(located):
    fulls, sample, lattice = located.fulls, located.sample, located.lattice
    primitive = sample.hkl @ lattice.to_primitive
    assert_array_equal(np.sort(fulls.row), np.flatnonzero((primitive % 1 == 0).all(axis=1)))
    turned = np.einsum("ni,nij->nj", located.hkl[fulls.orbit], lattice.rotations[fulls.place])
    assert_array_equal(np.where(fulls.friedel[:, None], -turned, turned), primitive[fulls.row])
    assert_array_equal(fulls.intensity, sample.intensity[fulls.row])
    assert_array_equal(fulls.sweep, sample.sweep[fulls.row])
    mates = np.concatenate([located.hkl @ lattice.rotations, -located.hkl @ lattice.rotations])
    orbits = [frozenset(map(tuple, own)) for own in mates.swapaxes(0, 1).tolist()]
    assert len(set(orbits)) == len(orbits)
    assert_array_equal(located.general, [len(own) == len(mates) for own in orbits])
    assert (np.diff(located.inverse_d2) >= 0).all()


def test_the_normalisation_is_that_of_a_dense_design_matrix(located):
    fulls, lattice, orbits = located.with_signal, located.lattice, len(located.expected)
    inverse_d2, mates = located.inverse_d2[:orbits], located.hkl[:orbits] @ lattice.rotations
    knots = np.unique(np.quantile(inverse_d2, np.linspace(0, 1, np.clip(orbits // 40, 2, 20))))
    tents = np.transpose([np.interp(inverse_d2, knots, tent) for tent in np.eye(len(knots))])
    q = mates @ np.linalg.cholesky(np.linalg.inv(lattice.metric))
    tensor = np.einsum("rni,rnj->nij", q, q) / len(q)
    tensor -= np.einsum("nii,jk->njk", tensor, np.eye(3)) / 3
    parity = np.eye(8)[(mates.astype(int) % 2 @ [4, 2, 1]).min(axis=0)]
    basis = np.hstack([tents, 4 * tensor.reshape(-1, 9) / inverse_d2.max(), parity])

    expected, terms, prior = located.expected[fulls.orbit], np.zeros(basis.shape[1]), 0.3**-2
    for _ in range(5):
        value, noise = normalised(fulls, expected)
        weight = located.general[fulls.orbit] / (1 + noise)
        values, weights = (np.bincount(fulls.sweep, weight * part) + 3 for part in (value, 1))
        scale, information = (values / weights)[fulls.sweep], np.bincount(fulls.orbit, weight)
        excess = np.bincount(fulls.orbit, weight * (value / scale - 1))
        normal = basis.T * information / (1 + information) @ basis + prior * np.eye(len(terms))
        step = np.linalg.solve(normal, excess / (1 + information) @ basis - prior * terms)
        terms += step
        expected *= scale * np.exp(basis @ step)[fulls.orbit]

    factors = normalise_sample(located).factors
    assert_allclose(factors.by_orbit[fulls.orbit] * factors.by_sweep[fulls.sweep], 1 / expected)


def test_each_rotation_is_scored_by_the_means_that_it_relates(located):
    data, holohedry = normalise_sample(located), located.lattice.holohedry
    fulls, size = data.fulls, len(holohedry)
    sweep_ops = np.arange(SWEEPS) % size
    factor = data.factors.by_orbit[fulls.orbit] * data.factors.by_sweep[fulls.sweep]
    value, noise = normalised(fulls, 1 / factor)
    value, weight = value - data.mean, located.general[fulls.orbit] / (1 + 4 * noise)
    key = fulls.orbit * size + holohedry.product[fulls.place, sweep_ops[fulls.sweep]]

    def total(terms):
        return np.bincount(key, terms, len(located.expected) * size).reshape(-1, size)

    count, weights = total(weight > 0), total(weight) + 1e-300
    mean, mean_noise = total(weight * value) / weights, total(weight * noise) / weights
    square = total(weight * value**2) / weights - mean_noise
    pooled_weight = (count > 0) / (1 + 4 * mean_noise / np.sqrt(np.maximum(count, 1)))
    pairs = np.where(count > 1, weights**2 - total(weight**2), 1)
    own_product = (total(weight * value) ** 2 - total((weight * value) ** 2)) / pairs

    for rotation, score in enumerate(score_rotations(data, sweep_ops)[0]):
        mate, twice = holohedry.product[:, rotation], 1 + (holohedry.orders[rotation] == 2)
        both = pooled_weight * pooled_weight[:, mate] * (count > (rotation == 0))
        product = mean * mean[:, mate] if rotation else own_product
        signal = (square + square[:, mate]) / 2
        agreement = (both * product).sum() / (both * signal).sum()
        scatter = np.linalg.norm(both * (product - agreement * signal)) / (both * signal).sum()
        assert score.pairs * twice == np.count_nonzero(both)
        assert_allclose([score.agreement, score.scatter], [agreement, scatter * twice**0.5])


def test_totals_by_reflection_give_the_sums_over_every_two_sweeps(located):
    data, holohedry = normalise_sample(located), located.lattice.holohedry
    means, pairs, product = data.pooled(), pair_sweeps(data), holohedry.product
    value = np.zeros((SWEEPS, len(located.expected), len(holohedry)))
    value[means.sweep, means.orbit, means.place] = means.weight * means.mean
    by_rotation = np.einsum("iop,jopr->ijr", value, value[:, :, product])
    by_rotation[np.diag_indices(SWEEPS)] = 0
    sweep_ops = 5 * np.arange(SWEEPS) % len(holohedry)
    for group in holohedry.subgroups:
        options = cosets(holohedry, group).first
        relations = product[product[options][:, None, group], holohedry.inverse[sweep_ops, None]]
        expected = by_rotation[:, np.arange(SWEEPS)[:, None], relations].sum(axis=(2, 3))
        assert_allclose(pairs._evidence(group, sweep_ops)[0], expected, atol=1e-9)


def test_the_lattices_have_the_subgroups_of_the_tables(located):
    holohedry = located.lattice.holohedry
    assert len(holohedry.subgroups) == {1: 1, 4: 5, 12: 16, 24: 30}[len(holohedry)]
    for group in holohedry.subgroups:
        assert set(holohedry.product[np.ix_(group, group)].flat) == set(group)

"""Shells, their means and the normal equations of a tensor, against NumPy."""

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.merging.intensities import columns_of, intensities_of
from jfmerge.merging.tensors import (
    Form,
    allowed_tensors,
    form_at,
    forms_of,
    normal_equations,
    normal_terms,
)
from jfmerge.merging.thin_shells import Shells, locate, on_curve, subsets_of
from jfmerge.symmetry.indices import pack_indices
from tests.merging.blocks import CRYSTAL

HKL = gemmi.make_miller_array(gemmi.UnitCell(*CRYSTAL.cell), CRYSTAL.group, 3.5)


@pytest.fixture
def columns():
    random, count = np.random.default_rng(0), len(HKL)
    values = random.normal(5, 9, count), random.uniform(1, 2, count), random.integers(1, 4, count)
    on_ice = (random.random(count) < 0.1).astype(np.uint8)
    return columns_of(CRYSTAL, HKL, *values, np.zeros(count, bool))._replace(on_ice_ring=on_ice)


def test_reflections_are_sorted_by_resolution_and_keep_their_serial_numbers(device, columns):
    data = intensities_of(device, CRYSTAL, columns)
    order = columns.key.searchsorted(device.download(data.columns.key))
    assert_array_equal(np.sort(order), np.arange(len(HKL)))
    assert_allclose(columns.inverse_d2[order], np.sort(columns.inverse_d2), rtol=1e-10)
    assert_array_equal(device.download(data.serial), np.cumsum(columns.on_ice_ring == 0)[order])
    assert_allclose([data.lowest, data.highest], np.quantile(columns.inverse_d2, [0, 1]))
    assert data.clear == np.count_nonzero(columns.on_ice_ring == 0)


def test_thin_shells_divide_each_subset_and_give_its_means(device, columns):
    data = intensities_of(device, CRYSTAL, columns)
    own = device.download_record(data.columns)
    masks = np.array(
        [own.on_ice_ring == 0, own.epsilon > 3, own.epsilon == 2, own.key == own.key[9]]
    )
    rows, subsets = subsets_of(data, device.upload(masks))
    assert list(map(len, subsets)) == masks.sum(axis=1).tolist()
    assert_allclose([each.highest for each in subsets], (masks * own.inverse_d2).max(axis=1))
    assert np.diff(subsets[3].thin_shells(40, 50)).tolist() == [1]
    for mask, subset in zip(masks[::2], subsets[::2], strict=True):
        shells, x = Shells(device, rows, subset.thin_shells(40, 50)), own.inverse_d2[mask]
        first = shells.count.cumsum() - shells.count
        assert shells.count.sum() == len(x) and shells.count.min() >= 40
        # The outer shells are full enough, so they have the least width.
        assert_allclose(np.diff(x[first[-6:]]), np.ptp(x) / 50, rtol=0.1)
        mean, sigma, epsilon = own.mean[mask], own.weight[mask] ** -0.5, own.epsilon[mask]
        terms = x, mean / sigma, abs(mean), abs(mean) / epsilon, np.log(sigma / epsilon)
        expected = np.add.reduceat(terms, first, axis=1) / shells.count
        assert_allclose(shells.means(data, log_error=True), expected, atol=1e-12)


def test_curves_are_interpolated_as_by_numpy():
    middles, values, x = np.array([1.0, 2, 4]), np.array([5.0, 3, 9]), [0, 1, 1.5, 2, 3.5, 4, 7]
    found = [on_curve(values, *locate(middles, each)) for each in x]
    assert_allclose(found, np.interp(x, middles, values))


def test_the_normal_equations_are_those_of_the_terms_about_their_means():
    hkl, tensors = HKL[::40], allowed_tensors(CRYSTAL)
    keys, s = pack_indices(hkl).tolist(), hkl @ CRYSTAL.symmetry.reciprocal_axes
    terms, forms = -np.einsum("ni,tij,nj->tn", s, tensors, s) / 2, forms_of(CRYSTAL, tensors)
    assert_allclose([[form_at(Form(*form), key) for key in keys] for form in forms], terms)
    weight, score = np.random.default_rng(0).random((2, len(hkl)))
    in_shell = np.arange(len(hkl))[:, None] % 3 == np.arange(3)
    sums = np.transpose(list(map(normal_terms, keys, weight, score))) @ in_shell
    found = normal_equations(sums, forms)
    means = (terms * weight) @ in_shell / (weight @ in_shell)
    centred = terms - means @ in_shell.T
    assert_allclose(found.means, means)
    assert_allclose(found.matrix, (centred * weight) @ centred.T)
    assert_allclose(found.gradient, centred @ score)
    assert_allclose(found.shift, score @ in_shell / (weight @ in_shell))

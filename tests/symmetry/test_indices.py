"""Every setting in gemmi's table of space groups, against gemmi."""

from functools import cache
from itertools import product

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.merging.completeness import possible_reflections
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import pack_index, unpack_index, unpack_indices
from tests.kernels import IndexFacts, describe_indices

NEAR = [hkl for hkl in product(range(-4, 5), repeat=3) if any(hkl)]
AXIAL = np.kron(np.eye(3, dtype=int), [[6], [-9], [12]])
HKL = np.vstack([NEAR, AXIAL, np.random.default_rng(0).integers(-900, 900, (50, 3))])
HKL = HKL.astype(np.int32)


def rotations(operations):
    return np.array([op.rot for op in operations.sym_ops]) // gemmi.Op.DEN


@cache
def all_settings():
    """Each group with a cell that has its symmetry and no more."""
    axes = np.array(gemmi.UnitCell(21, 29, 37, 79, 101, 107).orth.mat)
    settings = []
    for group in gemmi.spacegroup_table():
        turned = axes @ rotations(group.operations())
        metric = (turned.transpose(0, 2, 1) @ turned).mean(axis=0)
        lengths = np.sqrt(np.diag(metric))
        angles = np.degrees(np.arccos(metric[[1, 0, 0], [2, 2, 1]] * lengths / lengths.prod()))
        settings.append((group, Crystal(group.xhm(), (*lengths.tolist(), *angles.tolist()))))
    assert len(settings) > 550
    return settings


def facts_of(device, crystal, hkl=HKL):
    facts = device.empty_record(IndexFacts, len(hkl))
    symmetry = device.upload_record(crystal.symmetry)
    describe_indices(device, len(hkl), device.upload(hkl.astype(np.int16)), symmetry, facts)
    return device.download_record(facts)


def test_the_asymmetric_unit_and_isym_are_gemmi_s(device):
    for group, crystal in all_settings():
        asu, operations = gemmi.ReciprocalAsu(group), group.operations()
        reduced, isym = zip(*(asu.to_asu(hkl, operations) for hkl in HKL.tolist()), strict=True)
        facts = facts_of(device, crystal)
        assert_array_equal(unpack_indices(facts.key), reduced, group.xhm())
        assert_array_equal(facts.isym, isym, group.xhm())
        assert_array_equal(facts.inside, (np.array(reduced) == HKL).all(axis=1), group.xhm())


def test_epsilon_centrics_absences_and_resolution_are_gemmi_s(device):
    for group, crystal in all_settings():
        operations, facts, name = group.operations(), facts_of(device, crystal), group.xhm()
        assert_array_equal(facts.epsilon, operations.epsilon_factor_without_centering_array(HKL))
        assert_array_equal(facts.centric, operations.centric_flag_array(HKL), name)
        assert_array_equal(facts.absent, operations.systematic_absences(HKL), name)
        inverse_d2 = gemmi.UnitCell(*crystal.cell).calculate_1_d2_array(HKL)
        assert_allclose(facts.inverse_d2, inverse_d2, rtol=1e-6, err_msg=name)


def test_the_possible_reflections_are_gemmi_s(device):
    limits = np.array([19.01, 6.01, 4.01, 3.01])
    for group, crystal in all_settings():
        cell = gemmi.UnitCell(*crystal.cell)
        hkl = gemmi.make_miller_array(cell, group, limits[-1], limits[0])
        acentric = ~group.operations().centric_flag_array(hkl)
        inverse_d2, edges = cell.calculate_1_d2_array(hkl), limits**-2
        expected = [np.histogram(chosen, edges)[0] for chosen in (inverse_d2, inverse_d2[acentric])]
        found = possible_reflections(device, crystal, device.upload_record(crystal.symmetry), edges)
        assert_array_equal(found, expected, group.xhm())


def test_symmetry_mates_share_their_lattice_orbit(device):
    for group, crystal in all_settings():
        facts = facts_of(device, crystal)
        reduced = facts_of(device, crystal, unpack_indices(facts.key))
        present = facts.absent == 0
        assert_array_equal(facts.orbit[present], reduced.orbit[present], group.xhm())


@pytest.mark.parametrize(
    ("space_group", "cell", "holohedry"),
    [
        ("P 1", (50, 50.2, 70, 90, 90.3, 90), "P 4 2 2"),
        ("P 1 21 1", (40, 50, 70, 90, 90.5, 90), "P 2 2 2"),
        ("P 31", (50, 50, 70, 90, 90, 120), "P 6 2 2"),
        ("R 3:H", (50, 50, 170, 90, 90, 120), "R 3 2:H"),
        ("I 2 3", (78, 78, 78, 90, 90, 90), "I 4 3 2"),
    ],
)
def test_an_orbit_is_one_unique_reflection_of_the_lattice(device, space_group, cell, holohedry):
    group = gemmi.SpaceGroup(holohedry)
    asu, operations = gemmi.ReciprocalAsu(group), group.operations()
    hkl = HKL[~operations.systematic_absences(HKL)]
    unique = [tuple(asu.to_asu(index, operations)[0]) for index in hkl.tolist()]
    orbit = facts_of(device, Crystal(space_group, cell), hkl).orbit.tolist()
    assert len(set(zip(orbit, unique, strict=True))) == len(set(orbit)) == len(set(unique))


def test_packed_indices_sort_as_the_indices_do_and_unpack_again():
    hkl = list(product([-32768, -1, 0, 1, 32767], repeat=3))
    keys = sorted(pack_index(*index) for index in hkl)
    assert [unpack_index(key) for key in keys] == hkl
    assert_array_equal(unpack_indices(np.array(keys)), hkl)

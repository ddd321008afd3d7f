"""The lattice and its axes, against gemmi's tables."""

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jfmerge.symmetry.crystal import crystal_in
from jfmerge.symmetry.lattice import Lattice, axes_for_group, operator_text, reindexed_cell

SYMMORPHIC = [
    group
    for group in gemmi.spacegroup_table()
    if group.is_sohncke() and group.is_symmorphic() and group.is_reference_setting()
]


def test_every_lattice_finds_its_conventional_axes_from_skewed_primitive_ones():
    random = np.random.default_rng(0)
    assert len({group.number for group in SYMMORPHIC}) == 24
    for group in SYMMORPHIC * 2:
        cell = crystal_in(group, np.r_[random.uniform(20, 200, 3), random.uniform(75, 115, 3)]).cell
        skew = np.eye(3) + np.triu(random.integers(-1, 2, (3, 3)), 1)
        matrix = np.array(group.centred_to_primitive().rot) / 24 @ skew
        lattice = Lattice.of(reindexed_cell(cell, matrix), gemmi.SpaceGroup("P 1"))
        subgroup = lattice.subgroup_of(group, np.linalg.inv(matrix @ lattice.to_primitive))
        assert lattice.holohedry.laue_group(subgroup) == group.laue_str()
        axes = lattice.to_primitive @ axes_for_group(lattice, subgroup, group)[0]
        found = gemmi.UnitCell(*reindexed_cell(cell, matrix @ axes))
        assert found.is_compatible_with_spacegroup(group, 0.1), (group.xhm(), cell)
        assert_allclose(np.linalg.det(matrix @ axes), 1)


@pytest.mark.parametrize("text", ["k,l,h", "-h-k,k,-l", "h/2-k/2,h/2+k/2,l"])
def test_operators_are_written_as_they_act_on_indices(text):
    def image(h, k, l):
        return eval(text)

    assert operator_text(np.array([image(*axis) for axis in np.eye(3)])) == text

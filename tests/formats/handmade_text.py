"""Small text files and merged data with known content."""

import gemmi
import numpy as np

from tests.formats.handmade import CELL

PDB = """\
TITLE     A SMALL MODEL
CRYST1    7.000    8.000    9.000  90.00 100.00  90.00 P 1 21 1
ATOM      1  N   GLY A   1       1.000   2.000   3.000  1.00  5.00           N
ATOM      2  CA  GLY A   1       2.100   2.700   3.500  1.00  6.00           C
ATOM      3  C   GLY A   1       3.200   1.800   4.000  1.00  7.00           C
HETATM    4  N   MSE A   2       4.300   2.400   4.400  0.50  8.00           N
HETATM    5 ZN    ZN A   3       0.500   5.000   1.000  1.00  9.00          ZN
END
"""
_CRYSTAL = """\
data_a
_audit.creation_method 'a program'
_cell.length_a 30
_cell.length_b 40
_cell.length_c 50
_cell.angle_alpha 90
_cell.angle_beta 90
_cell.angle_gamma 90
_symmetry.space_group_name_H-M 'P 1 21 1'
_diffrn_radiation_wavelength.id 1
_diffrn_radiation_wavelength.wavelength 0.98
"""
UNMERGED_CIF = f"""{_CRYSTAL}#
loop_
_diffrn_refln.diffrn_id
_diffrn_refln.index_h
_diffrn_refln.index_k
_diffrn_refln.index_l
_diffrn_refln.intensity_net
_diffrn_refln.intensity_sigma
_diffrn_refln.pdbx_image_id
_diffrn_refln.pdbx_scan_angle
_diffrn_refln.pdbx_scale_value
1 1 2 3 10.5 1.5 1 0.5 1.1
1 2 2 3 20.5 2.5 2 1.5 1.2
1 3 2 3 30.5 3.5 3 2.5 1.3
2 4 2 3 40.5 4.5 1 0.5 1.4
#
"""
MERGED_CIF = f"""{_CRYSTAL}loop_
_space_group_symop.operation_xyz
x,y,z
-x,y+1/2,-z
#
loop_
_refln.index_h
_refln.index_k
_refln.index_l
_refln.status
_refln.F_meas_au
_refln.F_meas_sigma_au
1 2 3 o 10.5 1.5
2 2 3 f 20.5 2.5
3 2 3 o 30.5 3.5
#END OF REFLECTIONS
"""
HKLF4 = """\
   1   2   3   10.50    1.50   1
  -1  -2   3   20.50    2.50   1
   1   2   312345.67 1234.56   2
-100  -2  -3-1234.56    4.50   2
   0   0   0    0.00    0.00   0
"""
SHELX_INS = """\
TITL a small crystal
CELL 0.71073 30 40 50 90 90 90
ZERR 4 0.01 0.01 0.01 0 0 0
LATT -1
SYMM 0.5-X, -Y, 0.5+Z
SYMM -X, 1/2+Y, 1/2-Z
SYMM .5+X, .5-Y, -Z
SFAC C H
HKLF 4 1 1 0 0 0 1 0 0 0 1
END
"""
UNMERGED_SCA = """\
    2 P 1 21 1
  1  0  0  0  1  0  0  0  1
  0  0  0
 -1  0  0  0  1  0  0  0 -1
  0  6  0
   1   2   3   1   2   3     5 1 0  1    10.5     1.5
  -1  -2  -3   1   2   3     7 2 1  1    20.5     2.5
-100   2  -3 100   2   3100001 1 0  2123456.712345.67
"""
MERGED_SCA = """\
    1
 -987
    30.000    40.000    50.000    90.000   100.000    90.000 p21
   1   2   3    10.5     1.5    20.5     2.5
"""
IMGCIF = """\
loop_ _axis.id _axis.type _axis.depends_on
_axis.vector[1] _axis.vector[2] _axis.vector[3] _axis.offset[1] _axis.offset[2] _axis.offset[3]
ARM rotation . 1 0 0 . . .
Z translation ARM 0 0 -1 0 0 0
X translation Z 1 0 0 -0.5 0.4 0
Y translation X 0 -1 0 0 0 0
loop_ _diffrn_scan_frame_axis.axis_id _diffrn_scan_frame_axis.angle
_diffrn_scan_frame_axis.displacement
ARM 10 0
Z 0 150
loop_ _array_structure_list.precedence _array_structure_list.direction
_array_structure_list.axis_set_id
1 increasing X
2 increasing Y
loop_ _array_structure_list_axis.axis_set_id _array_structure_list_axis.axis_id
_array_structure_list_axis.displacement_increment
X X 0.172
Y Y 0.172
_array_intensities.overload 1000
"""


def write_merged_mtz(path, columns):
    """Of three reflections, with `columns` as {(label, type): values}."""
    mtz = gemmi.Mtz(with_base=True)
    mtz.spacegroup = gemmi.SpaceGroup("P 2 2 2")
    mtz.set_cell_for_all(gemmi.UnitCell(*CELL))
    for label, kind in columns:
        mtz.add_column(label, kind)
    hkl = [[1, 2, 3], [2, 2, 3], [3, 2, 3]]
    mtz.set_data(np.column_stack([hkl, *columns.values()]).astype(np.float32))
    mtz.write_to_file(str(path))
    return path

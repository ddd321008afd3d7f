"""R-free flags: the reflections that refinement must not see (Brünger, Nature 355 (1992) 472).

A flag is a hash of the reflection's orbit under the lattice's full symmetry. So twin mates share
it, and it does not depend on the resolution, the space group or what else was measured. Flags of a
reference are carried over.
"""

import gemmi
import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, mix_hash
from jfmerge.records.arrays import F64, I16, I32, I64, U8, Mask
from jfmerge.records.merged import Reference
from jfmerge.records.rows import Notice
from jfmerge.records.sweep import Cell
from jfmerge.symmetry.crystal import Crystal, rotations_and_centring
from jfmerge.symmetry.indexing import axes_of_reference
from jfmerge.symmetry.indices import DENOMINATOR, Symmetry, hash_index, lattice_orbit, pack_index
from jfmerge.symmetry.lattice import inverted

FREE = 0
_FLAGS = 20
# Keeps the flags apart from other draws by index. Changing it changes every free set.
_SALT = 0xF4EE
_ORIGIN = pack_index(0, 0, 0)
# A set must reach the share or the number of each pair. Programs choose 1 to 10 %, or 500 to 2,000.
_MIN_FREE = ((0.005, 100), (0.02, 10))
# Nearer to a half, the flags cannot show which set is the free one.
_MAX_FREE = 0.4
_MIN_TO_SPAN = 20


def new_free_flags(device: Device, symmetry: Symmetry, hkl: I16, least: int = FREE) -> U8:
    """Returns a flag from `least` to 19 for each of the flat (n, 3) indices, on the device."""
    flags = device.empty(len(hkl) // 3, np.uint8)
    _draw_flags(device, len(flags), hkl, symmetry, least, flags)
    return flags


@ItemKernel
def _draw_flags(u: int, hkl: I16, symmetry: Symmetry, least: int, flags: U8) -> None:
    key = pack_index(int(hkl[3 * u]), int(hkl[3 * u + 1]), int(hkl[3 * u + 2]))
    orbit = lattice_orbit(symmetry, key) - _ORIGIN
    flags[u] = least + mix_hash(hash_index(orbit), _SALT) % (_FLAGS - least)


def free_flags(crystal: Crystal, hkl: I16, reference: Reference | None) -> tuple[U8, int]:
    """Returns a flag from 0 (free) to 19 for each index, and how many come from the reference."""
    cpu = get_device("cpu")
    symmetry, indices = cpu.upload_record(crystal.symmetry), cpu.upload(hkl.astype(np.int16))
    flags = new_free_flags(cpu, symmetry, indices)
    if reference is None or reference.free_flag is None:
        return flags, 0
    flagged = reference.free_flag >= 0
    old_hkl, old = reference.hkl[flagged], _in_ccp4_convention(reference.free_flag[flagged])
    if old is None:
        return flags, 0

    group = gemmi.SpaceGroup(reference.space_group)
    rotations = np.array([op.rot for op in group.operations().sym_ops], np.int32)
    axes = np.eye(3)
    if rotations_and_centring(group) != rotations_and_centring(crystal.group):
        # A group that was named has its own axes. These are those by which the data were matched.
        axes = axes_of_reference(crystal.cell, crystal.group, reference)
    lattice = crystal.symmetry.lattice_rotations
    theirs_here, ours_there = old_hkl @ inverted(axes), hkl @ axes
    # The reflection's own flag comes last, since an old set need not respect twin laws.
    of_mate, has_mate = _look_up(_orbits(hkl, lattice), _orbits(theirs_here, lattice), old)
    own, known = _look_up(_orbits(ours_there, rotations), _orbits(old_hkl, rotations), old)
    flags = np.where(known, own, np.where(has_mate, of_mate, flags))
    flags = np.where(flags < _FLAGS, flags, new_free_flags(cpu, symmetry, indices, least=FREE + 1))
    return flags.astype(np.uint8), int((known | has_mate).sum())


def usable_free_flags(
    crystal: Crystal, hkl: I16, reference: Reference | None
) -> tuple[U8, int, list[Notice]]:
    """Returns what `free_flags` does, and notices. A reference's unusable set is replaced.

    A set must be sound both in its file and on these reflections.
    """
    flags, inherited = free_flags(crystal, hkl, reference)
    if reference is None or reference.free_flag is None:
        return flags, inherited, []
    fault = free_set_problem(reference)
    if fault is None and inherited and (fault := _fault_of(flags == FREE, hkl, crystal.cell)):
        fault = f"on the reflections in use, {fault}"
    if fault is None:
        return flags, inherited, []
    message = (
        f"{reference.flags_name or reference.name}: {fault}, so a new free set was made; R_free is "
        "too low at first for a model that was refined against these reflections"
    )
    return *free_flags(crystal, hkl, None), [Notice("free_set_replaced", message)]


def free_set_problem(reference: Reference) -> str | None:
    """Returns why the free set of a reference that has flags cannot be used, or None if it can."""
    assert reference.free_flag is not None
    flagged = reference.free_flag >= 0
    if (old := _in_ccp4_convention(reference.free_flag[flagged])) is None:
        return "all of its free flags are the same"
    return _fault_of(old == FREE, reference.hkl[flagged], reference.cell)


def _fault_of(free: Mask, hkl: I16 | I32, cell: Cell) -> str | None:
    count, total = int(free.sum()), len(free)
    least = max(min(share * total, enough) for share, enough in _MIN_FREE)
    if not least <= count <= _MAX_FREE * total:
        return f"its flags make {count:,} of {total:,} reflections free"
    d = gemmi.UnitCell(*cell).calculate_d_array(hkl.astype(np.int32))
    d_min, d_max = d[free].min(), d[free].max()
    if count >= _MIN_TO_SPAN and np.mean((d >= d_min) & (d <= d_max)) < 0.5:
        return f"its free reflections lie only between {d_max:.2f} and {d_min:.2f} Å"
    return None


def separates_twin_mates(reference: Reference) -> bool:
    """Returns whether the free set changes with the indexing. One that jfmerge made does not."""
    assert reference.free_flag is not None
    flagged = reference.free_flag >= 0
    free = np.asarray(_in_ccp4_convention(reference.free_flag[flagged])) == FREE
    lattice = Crystal(reference.space_group, reference.cell).symmetry.lattice_rotations
    orbit = _orbits(reference.hkl[flagged], lattice)
    return bool(np.isin(orbit[free], orbit[~free]).any())


def _in_ccp4_convention(flags: I32) -> I64 | None:
    """Returns the flags with 0 as the free one, or None if they are all the same.

    The free value is the lowest that no majority has: 0 of 0 to 19, but 1 where most are 0. A
    result of 20 or more stands for any flag of the working set.
    """
    values, counts = np.unique(flags, return_counts=True)
    if len(values) < 2:
        return None
    minority = 2 * counts <= len(flags)
    free = values[minority][0]
    keeps_numbers = free == FREE and minority.all()
    return np.where(flags == free, FREE, flags.astype(np.int64) if keeps_numbers else _FLAGS)


def _orbits(hkl: I16 | I32 | F64, rotations: I32) -> I64:
    """Returns a key that is equal for all indices that the rotations, in 24ths, and Friedel's law
    relate.
    """
    # Packing is linear, so it folds into the rotations. Doubles hold the products exactly.
    packers = rotations.reshape(-1, 3, 3) @ np.array([2.0**32, 2.0**16, 1.0])
    indices, largest = hkl.T.astype(np.float64, order="C"), np.zeros(len(hkl))
    for packer in packers:
        np.maximum(largest, np.abs(packer @ indices), out=largest)
    return np.rint(largest).astype(np.int64) // DENOMINATOR


def _look_up(wanted: I64, keys: I64, values: I64) -> tuple[I64, Mask]:
    """Returns the value at the first occurrence of each wanted key, and whether the key occurs."""
    keys, first = np.unique(keys, return_index=True)
    at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return values[first[at]], keys[at] == wanted

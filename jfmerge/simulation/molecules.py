"""Protein-like molecules: helices and loops of L-amino acids, folded without clashes."""

import gemmi
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jfmerge.records.arrays import F64
from jfmerge.simulation.randomness import stream

_BACKBONE = ("N", "CA", "C", "O", "CB")
# Unbranched, so that three torsions describe any of them.
_SIDE_CHAINS = {
    "ALA": (),
    "SER": ("OG",),
    "MET": ("CG", "SD", "CE"),
    "LYS": ("CG", "CD", "CE", "NZ"),
    "ARG": ("CG", "CD", "NE", "CZ"),
    "GLU": ("CG", "CD", "OE1"),
}
_SHARES = (0.08, 0.07, 0.05, 0.35, 0.25, 0.2)
_HELIX = (-62.0, -42.0)
_LOOPS = np.array([(-120.0, 135.0), (-70.0, 145.0), (-90.0, 0.0), (60.0, 40.0), (-65.0, -30.0)])
_TRIALS = 400
_ROTAMERS = 24
_NEAREST = 3.4


def make_molecule(residues: int = 80, seed: int = 0, domains: int = 1) -> gemmi.Structure:
    """One chain, centred on the origin and without a cell. Its domains are equally long."""
    random = stream(seed, "molecule")
    backbone = _fold(residues, domains, random)
    chain, taken = gemmi.Chain("A"), backbone.reshape(-1, 3)
    centre = taken.mean(axis=0)
    radius = np.sqrt(((taken - centre) ** 2).sum(axis=1).mean())
    for at, name in enumerate(random.choice(list(_SIDE_CHAINS), residues, p=_SHARES)):
        side = _side_chain(backbone[at], len(_SIDE_CHAINS[name]), taken, random)
        taken = np.vstack([taken, side])
        residue = gemmi.Residue()
        residue.name, residue.seqid, residue.het_flag = str(name), gemmi.SeqId(at + 1, " "), "A"
        labels = (*_BACKBONE, *_SIDE_CHAINS[name])
        for label, xyz in zip(labels, np.vstack([backbone[at], side]) - centre, strict=False):
            atom = gemmi.Atom()
            atom.name, atom.element = label, gemmi.Element(label[0])
            atom.pos, atom.b_iso = gemmi.Position(*xyz), 18 + 8 * (xyz @ xyz) / radius**2
            residue.add_atom(atom)
        chain.add_residue(residue)
    structure, model = gemmi.Structure(), gemmi.Model(1)
    model.add_chain(chain)
    structure.add_model(model)
    structure.setup_entities()
    return structure


def coordinates(molecule: gemmi.Structure) -> F64:
    return np.array([site.atom.pos.tolist() for site in molecule[0].all()])


def moved_to(molecule: gemmi.Structure, xyz: F64) -> gemmi.Structure:
    """A copy with other coordinates."""
    copy = molecule.clone()
    for site, position in zip(copy[0].all(), xyz.tolist(), strict=True):
        site.atom.pos = gemmi.Position(*position)
    return copy


def turned(molecule: gemmi.Structure, seed: int = 0) -> gemmi.Structure:
    """A copy in a random orientation about the origin, without its cell."""
    xyz = coordinates(molecule)
    turn = Rotation.random(rng=stream(seed, "orientation"))
    copy = moved_to(molecule, turn.apply(xyz - xyz.mean(axis=0)))
    copy.cell, copy.spacegroup_hm = gemmi.UnitCell(), ""
    return copy


def with_errors(molecule: gemmi.Structure, rmsd: float, seed: int = 0) -> gemmi.Structure:
    """A copy whose residues are each displaced as a whole, by `rmsd` Å."""
    sizes = [len(residue) for chain in molecule[0] for residue in chain]
    shifts = stream(seed, "coordinate error").normal(0, rmsd / np.sqrt(3), (len(sizes), 3))
    return moved_to(molecule, coordinates(molecule) + np.repeat(shifts, sizes, axis=0))


def bent(molecule: gemmi.Structure, hinge: int, degrees: float, seed: int = 0) -> gemmi.Structure:
    """A copy whose first chain is turned about the Cα of residue `hinge`, from that one on."""
    xyz, chain = coordinates(molecule), molecule[0][0]
    first = sum(len(residue) for residue in chain[:hinge])
    pivot = np.array(chain[hinge]["CA"][0].pos.tolist())
    axis = stream(seed, "hinge").normal(size=3)
    turn = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True)
    part = slice(first, chain.count_atom_sites())
    xyz[part] = pivot + turn.apply(xyz[part] - pivot)
    return moved_to(molecule, xyz)


def _fold(residues: int, domains: int, random: np.random.Generator) -> F64:
    """(residues, 5, 3). Grows by a loop and a helix at a time: of many, the most compact."""
    start = np.array([[0.0, 1.4, 0.0], [0.0, 0.0, 0.0], [1.45, -0.5, 0.0]])
    pieces: list[F64] = []
    ends, size = [start], -(-residues // domains)
    while (done := sum(map(len, pieces))) < residues:
        built = np.concatenate(pieces) if pieces else np.empty((0, 5, 3))
        loop = int(random.integers(3, 6))
        count = min(loop + int(random.integers(5, 12)), size - done % size, residues - done)
        angles = np.tile(_HELIX, (_TRIALS, count, 1))
        turns = _LOOPS[random.integers(len(_LOOPS), size=(_TRIALS, loop))]
        angles[:, :loop] = (turns + random.normal(0, 15, turns.shape))[:, :count]
        trials, next_ends = _grow(ends[-1], angles)
        free = np.flatnonzero(_are_free(trials, built))
        if len(free) == 0:
            # A dead end: take back the last piece.
            pieces, ends = pieces[:-1], ends[: max(1, len(ends) - 1)]
            continue
        alphas, own = trials[free, :, 1], built[done - done % size :, 1]
        if len(own):
            cost = ((alphas - own.mean(axis=0)) ** 2).sum(axis=2).mean(axis=1)
        else:
            # A new domain sets out away from the others.
            cost = -np.linalg.norm(alphas.mean(axis=1) - built[:, 1].sum(0) / max(done, 1), axis=1)
        best = free[cost.argmin()]
        pieces.append(trials[best])
        ends.append(next_ends[best])
    return np.concatenate(pieces)


def _grow(end: F64, angles: F64) -> tuple[F64, F64]:
    """Residues with these φ and ψ after the N, Cα and C in `end`, and the end after them."""
    n, ca, c = (np.tile(atom, (len(angles), 1)) for atom in end)
    grown = []
    for phi, psi in angles.transpose(1, 2, 0):
        # `end` holds the carbonyl C of the residue before, then this one's N and Cα.
        before, n, ca = n, ca, c
        c = _next_atom(before, n, ca, 1.52, 111.0, phi)
        oxygen = _next_atom(n, ca, c, 1.23, 120.5, psi + 180)
        grown.append(np.stack([n, ca, c, oxygen, _next_atom(c, n, ca, 1.53, 110.5, -122.5)], 1))
        next_n = _next_atom(n, ca, c, 1.33, 116.5, psi)
        n, ca, c = c, next_n, _next_atom(ca, c, next_n, 1.46, 121.5, 180.0)
    return np.stack(grown, axis=1), np.stack([n, ca, c], axis=1)


def _are_free(trials: F64, built: F64) -> np.ndarray:
    """Whether each keeps clear of itself, and leaves room for side chains beside the rest."""
    atoms = trials[:, :, [1, 4]].reshape(len(trials), -1, 3)
    residue = np.arange(atoms.shape[1]) // 2
    first, second = np.nonzero(residue[:, None] + 2 < residue)
    free = (((atoms[:, first] - atoms[:, second]) ** 2).sum(axis=2) > 4.0**2).all(axis=1)
    if len(built) > 2:
        tree = KDTree(built[:-2].reshape(-1, 3))
        near, _ = tree.query(trials[:, 2:], distance_upper_bound=_NEAREST + 1)
        joint, _ = tree.query(trials[:, :2], distance_upper_bound=_NEAREST)
        free &= np.isinf(near).all(axis=(1, 2)) & (joint > _NEAREST - 0.7).all(axis=(1, 2))
    return free


def _side_chain(residue: F64, length: int, taken: F64, random: np.random.Generator) -> F64:
    """The atoms after Cβ of the rotamer that packs best, cut short where none has room."""
    a, b, c = (np.tile(residue[at], (_ROTAMERS, 1)) for at in (0, 1, 4))
    atoms = np.empty((_ROTAMERS, length, 3))
    for at in range(length):
        torsion = random.choice([-60.0, 180.0, 180.0, 60.0], _ROTAMERS)
        a, b, c = b, c, _next_atom(a, b, c, 1.52, 113.0, torsion)
        atoms[:, at] = c
    away = np.linalg.norm(taken - residue[1], axis=1)
    others = taken[(away > 1.6) & (away < 12)]
    apart = np.linalg.norm(atoms[:, :, None] - others, axis=3)
    fitting = np.cumprod(apart.min(axis=2, initial=np.inf) > _NEAREST - 0.6, axis=1).sum(axis=1)
    contacts = (apart < 5).sum(axis=(1, 2))
    best = np.lexsort([contacts, fitting])[-1]
    return atoms[best, : fitting[best]]


def _next_atom(a: F64, b: F64, c: F64, bond: float, angle: float, torsion: F64 | float) -> F64:
    """The atom d with this distance to c, angle b-c-d and torsion a-b-c-d."""
    along = (c - b) / np.linalg.norm(c - b, axis=1, keepdims=True)
    normal = np.cross(b - a, along)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    bend, twist = np.radians(angle), np.radians(np.reshape(torsion, (-1, 1)))
    across = np.cos(twist) * np.cross(normal, along) + np.sin(twist) * normal
    return c + bond * (np.sin(bend) * across - np.cos(bend) * along)

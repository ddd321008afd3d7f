"""Structure factors of a placed model, its R factors, and σA-weighted map coefficients (Read, Acta
Cryst. A42 (1986) 140).
"""

import gemmi
import numpy as np
from scipy.special import i0e, i1e, softmax

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import LongItemKernel
from jfmerge.merging.free_flags import FREE
from jfmerge.mr.likelihood import Reflections, reflections_on, rice
from jfmerge.records.arrays import C128, F64, I64, Mask
from jfmerge.records.merged import Amplitudes, Phased
from jfmerge.records.radiation import is_electrons
from jfmerge.records.search import Atoms
from jfmerge.refinement.solvent import mask_factors
from jfmerge.refinement.structure_factors import Scatterers, indices_on, parameters_of
from jfmerge.symmetry.crystal import Crystal

_MAX_FITTED = 3000
# R_free from fewer reflections is uncertain by more than a quarter of itself.
_MIN_FREE = 10
# Bounds in e/Å³ and Å². Outside them the solvent would make up for atoms that the model lacks.
_SOLVENT_K, _SOLVENT_B = (0.0, 0.6), (10.0, 300.0)
_PER_SHELL, _MAX_SHELLS, _SAMPLED_PER_SHELL = 400, 20, 500
_SIGMA_A = np.sin(np.linspace(0.02, 1.45, 24))


def phase(observed: Amplitudes, atoms: Atoms) -> Phased:
    """Scales the model, with bulk solvent, to the observations, and returns its structure factors,
    map coefficients and R factors.
    """
    cpu, crystal = get_device("cpu"), Crystal(observed.space_group, observed.cell)
    electrons, parameters = is_electrons(observed.wavelength), parameters_of(atoms).ravel()
    indices = indices_on(cpu, crystal, observed.hkl, electrons)
    scatterers = Scatterers(cpu, crystal, atoms, float(indices.inverse_d2.max()) ** -0.5, electrons)
    of_atoms = scatterers.factors(scatterers.placed(parameters), indices)
    of_mask = mask_factors(cpu, crystal, atoms, parameters, indices)
    return phase_by(observed, of_atoms.view(np.complex128), of_mask.view(np.complex128))


def phase_by(observed: Amplitudes, of_atoms: C128, of_mask: C128) -> Phased:
    """Does as `phase`, given the structure factors of the atoms and of a solvent of 1 e/Å³.

    The scales and σA are fitted to the working set only.
    """
    hkl, f_obs, work = observed.hkl, observed.amplitude, observed.free_flag != FREE
    work = work if work.any() else ~work
    inverse_d2 = gemmi.UnitCell(*observed.cell).calculate_1_d2_array(hkl).astype(np.float64)
    scaling = _fit_scales(observed, of_atoms, of_mask, inverse_d2, work)
    solvent = scaling.k_sol * np.exp(-scaling.b_sol * inverse_d2 / 4)
    calculated = scaling.get_overall_scale_factor(hkl) * (of_atoms + solvent * of_mask)
    f_calc = np.abs(calculated)

    operations = gemmi.SpaceGroup(observed.space_group).operations()
    centric = operations.centric_flag_array(hkl)
    # The normalisation is a smooth function of resolution, so anisotropy goes into the weights.
    isotropic = np.exp(-scaling.b_overall.trace() / 3 * inverse_d2 / 4)
    shape = scaling.get_overall_scale_factor(hkl) / isotropic
    weight = operations.epsilon_factor_without_centering_array(hkl) * shape**2
    fom, d = _weights(f_obs, f_calc, inverse_d2, weight, centric, work)
    direction = np.exp(1j * np.angle(calculated))
    difference = fom * f_obs - d * f_calc

    def r_factor(chosen: Mask) -> float:
        return float(np.abs(f_obs - f_calc)[chosen].sum() / f_obs[chosen].sum())

    return Phased(
        observed=observed,
        calculated=calculated,
        figure_of_merit=fom,
        best_map=(fom * f_obs + np.where(centric, 0, difference)) * direction,
        difference_map=difference * direction,
        r_work=r_factor(work),
        r_free=r_factor(~work) if np.count_nonzero(f_obs[~work]) >= _MIN_FREE else None,
        k_solvent=scaling.k_sol,
        b_solvent=scaling.b_sol,
    )


def _fit_scales(
    observed: Amplitudes, of_atoms: C128, of_mask: C128, inverse_d2: F64, work: Mask
) -> gemmi.Scaling:
    """Fits the anisotropic scale and the bulk solvent's k and B with gemmi, within
    physical bounds.
    """
    cell, group = gemmi.UnitCell(*observed.cell), gemmi.SpaceGroup(observed.space_group)
    rows = np.flatnonzero(work)
    rows = rows[:: -(-len(rows) // _MAX_FITTED)]
    hkl, atoms, mask = observed.hkl[rows], of_atoms[rows], of_mask[rows]
    values = np.column_stack([observed.amplitude[rows], np.ones(len(rows))]).astype(np.float32)

    def fitted(fixed: C128, with_solvent: bool) -> gemmi.Scaling:
        own, solvent = (
            gemmi.ComplexAsuData(cell, group, hkl, each.astype(np.complex64))
            for each in (fixed, mask)
        )
        scaling = gemmi.Scaling(cell, group)
        scaling.use_solvent = with_solvent
        scaling.prepare_points(own, gemmi.ValueSigmaAsuData(cell, group, hkl, values), solvent)
        scaling.fit_isotropic_b_approximately()
        scaling.fit_parameters()
        return scaling

    free = fitted(atoms, bool(mask.any()))
    b_sol = float(np.clip(free.b_sol, *_SOLVENT_B))
    if b_sol == free.b_sol and _SOLVENT_K[0] <= free.k_sol <= _SOLVENT_K[1]:
        return free
    # gemmi's fit takes no bounds.
    damped, levels = np.exp(-b_sol * inverse_d2[rows] / 4) * mask, np.linspace(*_SOLVENT_K, 9)
    trials = {float(k): fitted(atoms + k * damped, False) for k in levels}
    k_sol = min(trials, key=lambda k: trials[k].calculate_r_factor())
    trials[k_sol].k_sol, trials[k_sol].b_sol = k_sol, b_sol
    return trials[k_sol]


def _weights(
    f_obs: F64, f_calc: F64, inverse_d2: F64, weight: F64, centric: Mask, work: Mask
) -> tuple[F64, F64]:
    """Returns the figure of merit m and the scale D of each reflection. `weight` is its expected
    intensity relative to that of its shell.
    """
    rows = np.flatnonzero(work)
    count = int(np.clip(len(rows) // _PER_SHELL, 1, _MAX_SHELLS))
    shells: list[I64] = np.array_split(rows[np.argsort(inverse_d2[rows], kind="stable")], count)
    middles = [inverse_d2[shell].mean() for shell in shells]

    def root_mean_square(amplitude: F64) -> F64:
        means = [np.mean(amplitude[shell] ** 2 / weight[shell]) for shell in shells]
        logarithm = np.interp(inverse_d2, middles, np.log(np.maximum(means, 1e-30)))
        return np.sqrt(weight * np.exp(logarithm))

    unit_obs, unit_calc = root_mean_square(f_obs), root_mean_square(f_calc)
    e_obs, e_calc = f_obs / unit_obs, f_calc / unit_calc
    samples = [shell[:: -(-len(shell) // _SAMPLED_PER_SHELL)] for shell in shells]
    sigma_a = np.interp(inverse_d2, middles, _likeliest_sigma_a(e_obs, e_calc, centric, samples))
    x = sigma_a * e_obs * e_calc / (1 - sigma_a**2)
    return np.where(centric, np.tanh(x), i1e(2 * x) / i0e(2 * x)), sigma_a * unit_obs / unit_calc


def _likeliest_sigma_a(e_obs: F64, e_calc: F64, centric: Mask, shells: list[I64]) -> F64:
    """Returns, for each shell, the mean of σA over a grid, weighted by its likelihood."""
    cpu, rows = get_device("cpu"), np.concatenate(shells)
    starts, llg = np.cumsum([0, *map(len, shells)]), np.empty((len(shells), len(_SIGMA_A)))
    ones = np.ones(len(rows))
    reflections = reflections_on(cpu, ones, e_obs[rows], ones, centric[rows])
    _score_shell(cpu, llg.size, reflections, e_calc[rows], starts, _SIGMA_A, llg.ravel())
    return softmax(llg, axis=1) @ _SIGMA_A


@LongItemKernel
def _score_shell(
    i: int, reflections: Reflections, e_calc: F64, starts: I64, grid: F64, llg: F64
) -> None:
    shell, sigma_a, total = i // grid.size, float(grid[i % grid.size]), 0.0
    for h in range(int(starts[shell]), int(starts[shell + 1])):
        own, _a, _b = rice(reflections, h, sigma_a * e_calc[h], 0.0, 1 - sigma_a * sigma_a)
        total += own
    llg[i] = total

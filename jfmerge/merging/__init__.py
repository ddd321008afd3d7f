"""From scaled fulls to merged intensities, their statistics, and what they say about the crystal.

A full is the intensity of one whole passage through the Ewald sphere. Begin with
`unique_reflections.py`, which holds the fulls, then `means.py`, which averages them, and
`data_sets.py`, which makes the merged data. `scaling` lies above this package, because fitting
scales needs the weighted means.

- weights, outliers, means, error_model, expectations: variances, outlier tests, means, ISa
- merge, statistics, resolution_limits, delta_cc_half: half sets, R_meas, CC½, the cut, ΔCC½
- french_wilson, free_flags, wavelengths, data_sets: amplitudes, R-free flags, the merged data
- wilson, patterson, twinning, diagnoses: Wilson B, anisotropy, translations, the L test
- rejection_codes, rejection_counts: why observations were left out, and how many
"""

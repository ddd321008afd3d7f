"""From input rows to scaled fulls.

A partial is what one frame recorded of a reflection, an event is one passage through the Ewald
sphere, and a full is the intensity of a whole event. `pipeline/scaling_pass.py` runs the steps in
this order, and is the place to begin.

- frames, events, measurements, preparation, partiality: rows are sorted into events and checked
- counting_noise, ice, photons: detector gain, backgrounds and ice rings
- frame_scales: one scale per frame, from frame_sums, unique_means and smoothing
- fulls: the sum of partials to fulls
- scaling_model: the corrections of the fulls, from table_layout, correction_terms,
  correction_table, residuals, normal_matrices, cholesky, cross_validation, joint_fit, frame_term
  and intensity_blend
- symmetry_trials, symmetry_sample, copied_frames: whether the data must be scaled again
- options, shadow_map, outcome: what goes in, and what comes out
"""

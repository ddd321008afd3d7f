"""Space-group determination and consistent indexing, as POINTLESS does them.

Begin with `decision.decide`. It takes a `sample` of scaled fulls after their `normalisation`, and
uses `laue` for the Laue group, `screws` for the screw axes, and `ambiguity`, `alignment` and
`reference` for the indexing of each sweep; `report` puts the result into words. In a small cell,
`small_molecule` chooses among all space groups: it merges a `unique_sample`, weighs its `absences`
and the signs of a `centre`, and returns the `evidence`. `indexing` chooses
the axes that a job starts on, `centring` finds a cell that is too large, and `duplicates` finds
sweeps that were given twice, from their `weak_pairs`. `crystal`, `lattice`, `holohedry` and
`indices` hold the arithmetic of cells, axes, rotations and Miller indices.
docs/methods/symmetry.md describes the method.
"""

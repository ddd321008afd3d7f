"""Molecular replacement: placing search models in the cell of merged data by maximum likelihood.

Begin with `search.search`. `strategy` decides what is tried next, and `rounds` adds one copy at a
time. `placement` finds each with the `rotation` function, the `translation` function, the `packing`
test and `rigid_body` refinement. `likelihood` has the log-likelihood gain (LLG).

`weak_placements` are tested by `morphing`, `rivals` goes back on earlier choices, and `hinges` lets
`domains` move. `chain_fit` and `completeness` inspect the result, and `verdict` judges it. `models`
and `data` prepare the inputs; `assembly` and `phasing` make the placed model and its maps.

A body is a model, or a domain of one, that moves rigidly. A copy is one placement of a body in the
asymmetric unit. docs/methods/search.md describes the method.
"""

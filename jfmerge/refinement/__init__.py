"""Refinement of a placed model against merged data, and the search of its maps for what is bound.

Begin with `refine.refine`. docs/methods/refinement.md describes the method.
"""

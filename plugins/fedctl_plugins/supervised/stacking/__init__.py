"""Trains several clients at once, as one stacked model.

`recording` captures the tensor operations of one client's forward and backward pass, `vectorize` replays them for many
clients by the `rules`, and `codegen` turns that replay into a plain function. `compiler` drives the three and proves
each result against a `replica` of the module, `cost` decides whether stacking pays, and `cohort` runs the turns.
"""

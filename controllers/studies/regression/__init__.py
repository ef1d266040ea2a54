"""The workflows `glm` and `cox`, which give the fit of the pooled rows from sums over the sites.

- `glm.py` and `cox.py` have the workflows, and what each asks of a site's table. `fit.py` has what they share.
- `cells.py` checks a model's counts against the floor, before anything else is summed over those rows.
- `glm_likelihood.py` and `cox_likelihood.py` compute one site's share at a point, and `newton.py` chooses the points.
"""

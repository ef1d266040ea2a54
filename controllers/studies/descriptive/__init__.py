"""The workflows `statistics` and `kaplan_meier`, which describe the rows and fit no model.

Both adapt their bins to the data, which takes several sums, each depending on the last. `steps.py` says how such a
procedure is written, and how those of many columns share their sums.

| module | holds |
|---|---|
| `statistics.py`, `kaplan_meier.py` | the workflows |
| `numeric_column.py`, `correlations.py` | what `statistics` shows of numbers |
| `quantiles.py`, `merging.py`, `suppression.py`, `few_values.py` | how each figure keeps the floor |
| `survival.py` | the estimate, its band and the log-rank test |
| `site_rows.py` | all that is computed from a site's rows, in the executor's process |
"""

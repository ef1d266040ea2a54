"""Combining the sites' scores, where that takes messages.

- `totals.py` is `ClientSideController.sum_scores`, by which a secure job knows only totals. `name_table.py` lets the
  sites agree on the metrics' names for it, without showing any site's list.
- `pooler.py` is `pool`, which finds the AUCs of any other job. `pooling_sums.py` adds up the counts for it.

The arithmetic of an AUC is in `workflow/pooling/`. docs/reference/metrics.md says who sees what.
"""

"""Metrics whose overall value is not the mean by examples: `Sum`, `Mean` and `AUC`.

- `reported.py` has those three, which a job's code puts in its metrics.
- `parts.py` has what a `Score` holds of each, and the overall value that follows from the sites' parts.
- `histograms.py` has the bins in which a site counts its cases for an AUC.
- `ranks.py` finds the AUC of all sites' cases by sums that show no label beside a score.

`runtime/scores/` has the messages.
"""

"""Metrics whose overall value is not the mean by examples: `Sum`, `Mean` and `AUC`.

- `reported.py` has those three, which a job's code puts in its metrics.
- `parts.py` has what a `Score` holds of each, and the overall value that follows from the sites' parts.
- `histograms.py` has the bins of an AUC, and the function that adds whole histograms up.
- `refinement.py` finds the same sum from dense arrays, which the sites can mask.

`runtime/pooling.py` keeps the histograms out of a round's record, and away from the server.
"""

"""From rows of examples to a site's part of a `private_sum`, before its noise. This runs in the executor's process.

- `terms.py` has what is public: the layout, the clip and the grid.
- `batches.py` checks what the job's function yields, and flattens it.
- `clipped_sum.py` adds each patient's rows, clips them, and sums over the patients.
"""

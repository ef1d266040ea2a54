"""`statistics` with `epsilon`: one `private_sum`, from whose noisy totals every figure is made.

It takes none of the other studies' steps. The job states each column's bounds or levels, so the sites have nothing to
agree on, and no `min_cell` applies: to withhold a figure for its true count would tell of that count.

totals.py    which totals there are, and what each patient adds to them
figures.py   the output, with the noise of each figure
workflow.py  the checks of the arguments, and the run
"""

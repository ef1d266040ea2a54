"""Averaging changes as integers, with no range to tune and nothing clipped.

A round has two sums. A small, exact one of each site's figures gives all sites the same scales. The large one adds
the sites' changes as integers that wrap around, so it has no order, and masks can cancel in it.

blocks.py         the runs of numbers that share a scale
figures.py        what a site puts into the small sum, from its update
totals.py         what that sum says: the new model's layout, the total weight, and each block's bound
extra_numbers.py  the numbers in a module's extra state, which go into the small sum too
codes.py          the integers of one block, and the way back
vector.py         which blocks travel, with what code and at what place; and one site's integers
new_model.py      the new model, from the summed integers

docs/reference/wire.md specifies the arithmetic.
"""

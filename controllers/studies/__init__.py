"""Studies: workflows that read each site's table, need no code of the job's, and equal the pooled answer.

All stand on one base:

- `study.py` has the two halves that a study subclasses, and the steps from the table to the committed output.
- `variables.py` says which columns a study wants, and what the sites have agreed them to be.
- `agreement.py` finds that agreement from what each site offers.
- `floor.py` has the arithmetic of `min_cell`.
- `site_part.py` reads the table in the executor's process, and `table.py` is what a study's functions get there.

docs/how-to/studies.md has the rules on what a study shows.
"""

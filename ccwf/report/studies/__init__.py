"""The outputs of the study workflows, as a paper would show them.

`load.py` reads each output from the result's folder. `characteristics.py`, `regression.py` and `survival.py` turn it
into an `Exhibits`, which `as_html.py`, `as_text.py` and `as_csv.py` write out.
"""

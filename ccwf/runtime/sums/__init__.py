"""Sums over all sites, in which no site sees what another has put in.

Four modules serve any sum of integer vectors:

- `rings.py` adds and subtracts vectors of integers that wrap around.
- `pads.py` has the masks, which cancel in the sum, and the exchange of their seeds.
- `slots.py` hashes what the inputs to one sum must have in common.
- `outbox.py` keeps a site from giving two different inputs to one sum, whatever is restarted or deleted.
  Its journal is `storage/sum_journal.py`.

Three make sums of arrays of them, a workflow's and the engine's: `exact_encoding.py` turns arrays into integers,
`summer.py` has the steps, and `sum_messages.py` the messages.

A `private_sum` is such a sum, whose input `private_input.py` makes of the patients' clipped sum, from
`tensors/patients/`, and the noise of `discrete_gaussian.py`. The outbox notes its cost first.

docs/reference/wire.md specifies the bytes, and docs/explanation/security.md says what a sum hides.
"""

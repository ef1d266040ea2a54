"""The messages by which sites share the work on a large model, so that no site's link carries more than another's.

The arithmetic is in `tensors/shards/`.

shared_round.py    what every shared round has: the owners' pieces, and the comparison of the results
float_round.py     a round in which updates travel as they are, and the leader's orders for it
integer_round.py   a round in which changes travel as integers, whose arithmetic is in `tensors/fixed_point/`
summing.py         that round's small sum, and the place for its masks
ring_shards.py     that round's shards: encoded when pulled, added by their owners, and placed by all
spreading.py       the first model, which each site helps to pass on
outline.py         a model's description, which travels without its numbers
one_process.py     the short way that simulated sites in one process take
agreed_models.py   the models that all sites have made alike, so that a checkpoint of one need not travel
"""

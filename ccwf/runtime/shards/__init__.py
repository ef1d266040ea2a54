"""The messages by which sites share the work on a large model, so that no site's link carries more than another's.

The arithmetic is in `tensors/shards/`.

shared_round.py    what every shared round has: the owners' pieces, and the comparison of the results
float_round.py     a round in which updates travel as they are, and the leader's orders for it
spreading.py       the first model, which each site helps to pass on
outline.py         a model's description, which travels without its numbers
one_process.py     the short way that simulated sites in one process take
agreed_models.py   the models that all sites have made alike, so that a checkpoint of one need not travel
"""

"""Averaging a model in shards: each owner reduces its part of all updates, and every site puts the results together.

A shard is a run of the model's bytes. It is cut into pieces, so that one travels while the next is reduced.

dealing.py   which pieces each owner gets, and a shard as a model of its own
reducer.py   the arithmetic at one site: reducing its own pieces, and placing everybody's in the new model
"""

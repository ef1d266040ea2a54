"""What a secure job adds to training and to a shared round, so that no site sees another's update.

The masks, the outbox and the sums are in `runtime/sums/`, and the round in integers is in `runtime/shards/`.

secure_steps.py     what `ViewSession` calls in a secure job
stored_updates.py   an update and the state that came with it, written once and used again in a repeated round
masked_round.py     the shared round, where it differs from one without masks
masked_summing.py   one round's sums in their order: who has data, the weights and peaks, and the update
agreement.py        every site's comparison of its model with every other's
"""

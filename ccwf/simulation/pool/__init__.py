"""The backends `pool` and `ray`, on which a few workers run the training code of many sites."""

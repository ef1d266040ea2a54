"""A job's folder: reading and checking it, packing it into a bundle, and the order that its submitter signs."""

"""Which files of a job's folder travel, and the bundle that they travel in."""

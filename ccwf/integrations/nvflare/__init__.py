"""A job folder in NVFlare's layout, read into the same spec as job.yaml. NVFlare itself is never imported."""

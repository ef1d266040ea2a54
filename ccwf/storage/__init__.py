"""A site's files of one job: checkpoints, saved state, model files and their receipts."""

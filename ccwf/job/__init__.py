"""A job folder becomes a validated spec and a bundle."""

"""A job's progress and summary on a terminal."""

"""A job's `ModelLearner`: reading it from the files, and running it as a script at the site."""

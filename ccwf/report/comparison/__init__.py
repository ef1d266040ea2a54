"""The page that compares runs. `runs.py` reads them, `settings.py` finds how they differ, and `sections.py` says it."""

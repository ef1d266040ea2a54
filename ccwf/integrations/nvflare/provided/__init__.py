"""What a job's code finds when it imports `nvflare`. `aliases.py` has the table of import paths."""

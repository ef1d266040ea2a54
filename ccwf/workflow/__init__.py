"""What the authors of jobs and workflows subclass, call or are handed."""

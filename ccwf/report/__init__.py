"""What people see of a job: its result and its progress."""

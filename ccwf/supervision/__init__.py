"""The server's watch over a job: which sites are live, what has been committed, and when a workflow ends."""

"""The child processes that run a job at a site or at the server: the job process, and its executor's process."""

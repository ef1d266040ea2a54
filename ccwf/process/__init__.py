"""The child process that runs a job's code, on a site and on the server alike."""

"""The server daemon: one port, a blind relay, and a supervisor for each job."""

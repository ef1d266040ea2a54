"""The server daemon: one port, a blind relay, and a coordinator per job."""

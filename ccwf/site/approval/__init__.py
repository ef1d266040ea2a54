"""The owner's say in what runs at a site.

The owner's console writes decisions to files, and the daemon reads them afresh for every job. So a decision holds
whether or not the daemon runs, and nothing that comes over the network can make or erase one.

| module | holds |
|---|---|
| `terms`, `contents`, `ruling` | pure: what an approval covers, what a bundle brings, and whether a job may run |
| `decisions`, `waiting_jobs` | the folders `decisions/` and `waiting/` |
| `approvals` | the two above and the rules together, for the daemon and the console alike |
| `intake`, `held_job` | the daemon's work for a job that may not run yet |
| `signals` | how the console and a running daemon learn of each other |
"""

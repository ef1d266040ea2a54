"""`ccwf dashboard`: live, read-only pages about a server's sites and jobs, or about a folder of simulations.

A `PageSource` knows the sites and jobs: `ServerSource` asks a server, and `FolderSource` reads workspaces.
`overview.py` and `job_page.py` make HTML of that. `app.py` serves it, and static/dashboard.js asks for it every second.
"""

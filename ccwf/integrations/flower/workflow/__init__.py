"""The engine's side of a run, in each site's job process. It imports no `flwr`, and cannot read the payloads.

site_part.py           what a site does in each view
host.py                carries the ServerApp's messages to the nodes, and their replies back
server_app_process.py  starts the ServerApp's process, and hears what it sends and prints
app_folder.py          the ServerApp's copy of the app, and the files that it has written there
rounds.py              sorts the replies into rounds, and judges whether anything has succeeded
node.py                answers each message once

A running ServerApp cannot be saved in a checkpoint. So nothing here goes back to the last commit in a new view. The
host sends its open messages again, and a node that has answered one sends the same reply again.
"""

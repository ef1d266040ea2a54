"""The app's side of a run: all code that imports `flwr`. It runs only in processes that hold no keys.

client_app.py     gives one message to the ClientApp, in the executor's process
server_main.py    the entry point of the ServerApp's process
grid.py           the Grid that the ServerApp is given
too_few_nodes.py  ends a ServerApp that would wait for ever
payloads.py       Flower's messages and records as bytes
reply_scores.py   the count and the metrics in a reply
identity.py       the numbers by which Flower knows a run and its nodes
seeding.py        imports each half of the app, and seeds the random generators
"""

import os

# Flower would contact its makers. It reads these when it is imported, which no module here does before this has run.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

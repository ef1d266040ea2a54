"""`python recording.py FILE KIT` is the real server, which also writes to FILE all that it is sent, without CURVE."""

import sys
from unittest.mock import patch

from ccwf.cli import main
from ccwf.server.connections import Connections

on_message = Connections._on_message

if __name__ == "__main__":
    with open(sys.argv[1], "ab", buffering=0) as traffic:  # noqa: PTH123

        def record(connections, user, channel, frames):
            traffic.write(b"".join(frames))
            on_message(connections, user, channel, frames)

        sys.argv[1] = "server"
        with patch.object(Connections, "_on_message", record):
            main()

"""With this folder on PYTHONPATH, a site's processes write every frame that they open to the file $OPENED_FRAMES."""

import os
from pathlib import Path

from ccwf.trust.sealing import ProcessPair

open_frame = ProcessPair.open


def open_and_record(pair, frame, body, into):
    open_frame(pair, frame, body, into)
    with Path(os.environ["OPENED_FRAMES"]).open("ab") as file:
        file.write(bytes(frame.raw) + bytes(into))


ProcessPair.open = open_and_record

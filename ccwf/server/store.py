"""For cli/serve.py, until it imports this from the job store."""

from ..job_store.store import StoreError as StoreError

"""The gate, which all that leaves a site passes. It enforces the site's rules on it, and records it before it goes.

Start with `kinds.py`, the table of every message that a site sends, and `rules.py`, the rules about what may leave.
The gate has a part for each way out:

| class         | stands between                       | for                                        | runs in         |
|---------------|--------------------------------------|--------------------------------------------|-----------------|
| `TaskGate`    | the job's code and its workflows     | updates, scores and logged values          | the job process |
| `FilterGate`  | the job's code and its workflows     | the weights, if the job names filters      | the job process |
| `PeerGate`    | the workflows and other sites        | messages, models and checkpoints           | the job process |
| `ControlGate` | the job and the server               | reports, commits, warnings and errors      | the daemon      |
| `RequestGate` | the site and whoever asks it         | logs, downloads and all other replies      | the daemon      |

In a job with `secure: true`, `TaskGate` writes the site's figures to its own log, and `OwnResults` keeps a workflow
from sending them by mistake. `private_jobs.py` says what becomes of each kind of message in a private job.

The last three write the record in `record.py`. The transport below the gate adds only framing, keys,
acknowledgements and pings.
"""

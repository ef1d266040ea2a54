"""The example of settings that comes with a kit. It sets nothing, and every commented line works as it stands."""

EXAMPLE = "settings.example.yaml"
_HEAD = """\
# Your settings go in settings.yaml, which provisioning never writes: start it as a copy of settings.example.yaml.
# A key that is left out has its default.

"""
_SERVER = """\
# Another address for the server: host:port, or wss://host/path, which follows HTTPS_PROXY.
# Default: the provisioned one.
#server: 127.0.0.1:8002
"""
_STATE = """\
# An existing folder for all that the daemon writes, so that the kit may be read-only. Default: the kit.
#state: /var/lib/ccwf/state
"""
_DISK = """\
# The limit of each job's log, which keeps its newest entries.
#max_log_mib: 100

# Days after which a finished job's code, work folder, checkpoints and log are removed. Its models and records stay.
# Default: nothing is removed.
#keep_days: 30

# The free space without which no job starts. Default: a twentieth of the disk, from 1 to 256.
#min_free_mib: 20000
"""
_METRICS = """\
# Where to serve /metrics for Prometheus, and /health. Whoever can connect may read them. Default: nowhere.
#metrics: 127.0.0.1:9101
"""

TEMPLATES = {
    "admin": f"""{_HEAD}{_SERVER}
# true lets a server that has had real sites run this admin's jobs on simulated ones.
#allow_simulation: false
""",
    "server": f"""{_HEAD}\
# Where to listen. Default: every interface, at the provisioned port, and IPv4 alone if the host has such an address.
#bind: 0.0.0.0:8002

# Where to listen for those who dial a wss:// address. Default: nowhere.
# Behind a reverse proxy that ends TLS, leave out the certificate and its key.
#websocket: 0.0.0.0:8443
#certificate: fullchain.pem
#key: privkey.pem

{_STATE}
{_METRICS}
{_DISK}
# The largest job that is accepted, from 1 to 512.
#max_bundle_mib: 512
""",
    "site": f"""{_HEAD}{_SERVER}
{_STATE}
{_METRICS}
# What jobs get as ctx.data: a path, or a map from job name to path. Default: none.
# With a map, a job that it does not name is refused.
#data: /srv/data

# What this site's CSV files leave open. Give only what an error asks for.
#table: {{separator: ";", decimal: ",", encoding: cp1252, skip: 2, missing: ["?"]}}

# Numbers, booleans and text for an app that reads its node's config. ccwf never sends them from this site.
#node_config: {{dataset-path: /srv/data/scans, batch-size: 16}}

# How many jobs may run here at once.
#max_jobs: 1

{_DISK}
# A direct lane for peers, and the address by which they reach it. Default: none; all goes through the server.
#listen: 0.0.0.0:8100
#advertise: site.example.org:8100

# true runs jobs under bubblewrap: no network, no kit, the data read-only. Default: as the daemon's user, unconfined.
#sandbox: true
# The variables that the sandbox gets, and the paths that it shows besides Python, the job and its data.
#environment: [CUDA_VISIBLE_DEVICES, OMP_NUM_THREADS=4]
#read_only: [/opt]

# In place of the sandbox, words to put before the command that runs a job's code: [apptainer, exec, --nv, site.sif]
#launcher: []

# The interpreter that runs jobs' functions and scripts. It needs the same release of ccwf. Default: the daemon's.
#python: /opt/envs/imaging/bin/python

# The policy wins over the server and the job.
policy:
  #submitters: any            # or a list of admins
  #code: ask                  # you approve jobs in 'ccwf owner'; or any, builtin, or a list of bundle hashes
  #unsealed: false            # true allows private_p2p: false
  #server_aggregation: false  # true allows weights to go to the server
  #download: [submitter]      # who may fetch models from this site: any, or a list of admins
  #outputs: false             # true lets them fetch the files that a job writes too, which may hold any data
  #share_logs: false          # true lets logs and error texts, which may quote data, leave the site
  #share_packages: false      # true lets admins list the Python packages here, with 'sys_info -d'
  #min_examples: 0            # 10 lets no update, metric or count leave that comes from fewer than 10 examples
  #min_cell: 5                # the smallest count, other than 0, that a study may show
  #secure: false              # true refuses jobs that are not secure; {{colluders: 2}} also those with under 4 sites
  # A budget of differential privacy over all jobs, as in {{epsilon: 3, delta: 1e-5, patient: mrn}}. Then only private
  # jobs run here. `patient` is your tables' column of ids, or false if no patient has more than one row.
  #privacy: false
""",
}

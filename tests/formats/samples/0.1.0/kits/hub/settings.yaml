# This file is yours: provisioning again never changes it. A key that is left out has its default.

# Where to listen. Default: every interface, at the provisioned port.
#bind: 0.0.0.0:8002

# The largest job that is accepted, from 1 to 512.
#max_bundle_mib: 512

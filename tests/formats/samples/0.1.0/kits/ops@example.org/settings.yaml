# This file is yours: provisioning again never changes it. A key that is left out has its default.

# Another host:port for the server, such as a tunnel's. Default: the provisioned one.
#server: 127.0.0.1:8002

"""No process of a run contacts an outside address, or looks up a name."""

import ipaddress
import json
import os

from tests.frameworks.flower.small_apps import simulate, write_app

# Python imports this in every process. A use of the network shows here even where it would fail in silence.
WATCH = """
import json, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "urllib.Request"):
        host = arguments[0]
    else:
        return
    with open({record!r}, "a") as record:
        record.write(json.dumps(str(host)) + "\\n")

sys.addaudithook(watch)
"""
# It is a legacy app, since that API reports its use. Each half shows by an address of its own that it is watched.
SERVER = """
import socket
from flwr.server import ServerAppComponents, ServerConfig, strategy
socket.getaddrinfo("127.0.0.2", 0)
app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy.FedAvg(), config=ServerConfig(1)))
"""
CLIENT = """
import socket
from flwr.client import NumPyClient

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(1)]

    def fit(self, parameters, config):
        socket.getaddrinfo("127.0.0.3", 0)
        return parameters, 1, {}

app = ClientApp(lambda context: Client().to_client())
"""


def is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def test_every_address_that_a_run_uses_is_on_loopback(tmp_path, monkeypatch):
    record = tmp_path / "addresses"
    (tmp_path / "watch").mkdir()
    (tmp_path / "watch/sitecustomize.py").write_text(WATCH.format(record=str(record)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "watch"), prepend=os.pathsep)
    simulate(write_app(tmp_path, SERVER, CLIENT), backend="processes")
    hosts = set(map(json.loads, record.read_text().splitlines()))
    assert {"127.0.0.1", "127.0.0.2", "127.0.0.3"} <= hosts
    assert not [host for host in hosts if not is_loopback(host)]

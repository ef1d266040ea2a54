"""A federation in network namespaces, whose sites can reach nothing but a tinyproxy, and that nothing but nginx.

    north, south --- proxy (tinyproxy) --- hub (nginx on 443, and the server on loopback)

No namespace forwards packets, or has a link to the machine's own network.
"""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import yaml

from ccwf.kit.provision import provision
from tests.deployment.cluster import Daemon
from tests.docs.pages import blocks
from tests.end_to_end.harness import CCWF, PATIENCE, ROOT, run, started
from tests.websocket.certificates import TlsAuthority, without_proxies

HOST = "hub.example.org"
URL = f"wss://{HOST}/ccwf"
HUB = "10.71.0.2"
PROXY = "10.71.0.1:3128"
PASSWORD = "Tr0ub4dor-and-3"
BEHIND_PROXY = ("north", "south")


def what_is_missing():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    if absent := [program for program in ("ip", "tc", "nginx", "tinyproxy") if not shutil.which(program)]:
        return f"not installed: {', '.join(absent)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this machine allows no new namespaces"
    return None


def documented(language):
    """The first block in that language on the manual's page."""
    return next(block.text for block in blocks(ROOT / "docs/how-to/proxies.md") if block.language == language)


class Hospitals(ExitStack):
    """The namespaces, kits and programs. The site `west` is beside the server, and dials its host:port."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.kits = directory / "kits"
        self.authority = TlsAuthority(directory / "tls")
        self.authority.issue(HOST)
        self.running = {}
        self._ever_run = []
        self._prefix = f"ccwf-{secrets.token_hex(3)}"

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._make_network()
            self._make_kits()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        try:
            for name in list(self.running):  # if it were killed, nginx's master could replace a worker meanwhile
                self.stop(name)
        finally:
            super().__exit__(*exception)

    def inside(self, space):
        """The arguments of `ip` that run a command in a namespace."""
        return ["netns", "exec", f"{self._prefix}-{space}"]

    def environment(self, password=PASSWORD):
        proxy = f"http://hospital:{password}@{PROXY}"
        return without_proxies() | {"HTTPS_PROXY": proxy, "http_proxy": proxy, "SSL_CERT_FILE": self.authority.path}

    def limit(self, site, mbit):
        """Hold a site's link to that rate, each way."""
        for space, device in ((site, "uplink"), ("proxy", site)):
            rate = f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 128k latency 100ms"
            subprocess.run(["ip", *self.inside(space), *rate.split()], check=True)

    def packets_dropped(self):
        """How many packets the sites have sent past the proxy."""
        counters = subprocess.check_output(["ip", *self.inside("proxy"), "cat", "/proc/net/snmp"], text=True)
        names, values = (line.split() for line in counters.splitlines()[:2])
        return int(values[names.index("InAddrErrors")])

    def start_server(self):
        self._start("hub", "hub", CCWF, "server", self.kits / "hub").says("listens on")

    def start_site(self, site):
        if site in BEHIND_PROXY:
            return self._start(site, site, CCWF, "site", self.kits / site, env=self.environment())
        return self._start(site, "hub", CCWF, "site", self.kits / site)

    def start_nginx(self, edit=lambda block: block):
        folder = self.directory / "nginx"
        folder.mkdir(exist_ok=True)
        block = edit(documented("nginx")).replace("/etc/ssl/hub", str(self.authority.path.parent))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"daemon off; user root; pid {folder}/pid; error_log stderr notice; events {{}}\n"
            f"http {{ access_log off; root {folder}; {temporary}\n{block}}}\n"
        )
        self._start("nginx", "hub", "nginx", "-e", "stderr", "-c", folder / "nginx.conf").says("start worker process")

    def start_proxy(self, port=443):
        """It lets a user with the password connect to that port."""
        settings = self.directory / "tinyproxy.conf"
        listen, _, listen_port = PROXY.partition(":")
        settings.write_text(
            f"Listen {listen}\nPort {listen_port}\nConnectPort {port}\nBasicAuth hospital {PASSWORD}\nLogLevel Info\n"
        )
        self.start_in_proxy_space("tinyproxy", "-d", "-c", settings).says("Accepting connections")

    def start_in_proxy_space(self, *command):
        """Only there does the server's name resolve: `ip netns exec` gives each command mounts of its own."""
        hosts = self.directory / "hosts"
        hosts.write_text(f"{HUB} {HOST} other.example.org\n")
        script = 'mount --bind "$0" /etc/hosts && exec "$@" >&2'
        return self._start("proxy", "proxy", "sh", "-c", script, hosts, *command)

    def stop(self, name):
        command = self.running.pop(name).command
        if name == "proxy":
            command.kill()  # on SIGTERM, tinyproxy waits for its connections
        else:
            command.terminate()
        command.wait(PATIENCE)

    def as_admin(self, *arguments, password=PASSWORD, code=0):
        """Run `ccwf` behind north's proxy."""
        return run(*self.inside("north"), CCWF, *arguments, program="ip", env=self.environment(password), code=code)

    def console(self, line, **options):
        return self.as_admin("admin", self.kits / "boss", "--json", "-c", line, **options)

    def configure(self, name, **settings):
        path = self.kits / name / "settings.yaml"
        before = yaml.safe_load(path.read_text()) if path.exists() else {}
        path.write_text(yaml.safe_dump(before | settings))

    def output(self):
        """All that ccwf's daemons have printed so far."""
        return "".join(
            line for name, daemon in self._ever_run if name not in ("proxy", "nginx") for line in daemon.lines
        )

    def _start(self, name, space, *command, env=None):
        options = {"program": "ip", "env": env or without_proxies(), "stdout": subprocess.DEVNULL}
        daemon = Daemon(self.enter_context(started(*self.inside(space), *command, **options)))
        self.running[name] = daemon
        self._ever_run.append((name, daemon))
        return daemon

    def _make_network(self):
        def ip(space, words):
            subprocess.run(["ip", "-n", f"{self._prefix}-{space}", *words.split()], check=True)

        for space in ("proxy", "hub", *BEHIND_PROXY):
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{space}"], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{space}"], check=True)
            ip(space, "link set lo up")
        for number, space in enumerate(("hub", *BEHIND_PROXY)):
            ip("proxy", f"link add {space} type veth peer name uplink netns {self._prefix}-{space}")
            ip("proxy", f"address add 10.71.{number}.1/24 dev {space}")
            ip("proxy", f"link set {space} up")
            ip(space, f"address add 10.71.{number}.2/24 dev uplink")
            ip(space, "link set uplink up")
            if space in BEHIND_PROXY:  # all else is then dropped in silence, as by a firewall
                ip(space, f"route add default via 10.71.{number}.1")
        subprocess.run(["ip", *self.inside("proxy"), "sh", "-c", "echo 0 > /proc/sys/net/ipv4/ip_forward"], check=True)

    def _make_kits(self):
        participants = [
            {"name": "hub", "type": "server", "host": "127.0.0.1", "url": URL},
            *({"name": site, "type": "site"} for site in (*BEHIND_PROXY, "west")),
            {"name": "boss", "type": "admin", "role": "project_admin"},
        ]
        project = self.directory / "project.yml"
        project.write_text(yaml.safe_dump({"name": "hospitals", "participants": participants}))
        provision(project, self.kits)
        self.configure("hub", bind="127.0.0.1:8002", **yaml.safe_load(documented("yaml")))
        for site in (*BEHIND_PROXY, "west"):
            self.configure(site, policy={"code": "any"})
        self.configure("west", server="127.0.0.1:8002", listen=f"{HUB}:8100")

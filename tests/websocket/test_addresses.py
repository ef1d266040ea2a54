"""wss:// addresses in settings.yaml, project.yml and kits."""

import json

import pytest

from ccwf.errors import ConfigError
from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.settings import AdminSettings, ServerSettings, load_settings

URL = "wss://hub.example.org/ccwf"


def settings(folder, text, kind):
    (folder / "settings.yaml").write_text(text)
    return load_settings(folder, kind)


def provisioned(folder, server_keys):
    participants = f"[{{name: hub, type: server, {server_keys}}}, {{name: a, type: site}}]"
    (folder / "project.yml").write_text(f"name: p\nparticipants: {participants}\n")
    return "\n".join(provision(folder / "project.yml", folder / "kits"))


@pytest.mark.parametrize("address", [URL, "WSS://HUB", "wss://10.0.0.5:8443/", "wss://[fd00::5]:443/a/b-c"])
def test_a_wss_address_is_taken(tmp_path, address):
    assert settings(tmp_path, f'server: "{address}"', AdminSettings).server == address


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("ws://hub/ccwf", "or a wss:// address"),
        ("https://me:SECRET@hub/ccwf", "or a wss:// address"),
        ("hub/ccwf", "or a wss:// address"),
        ("wss://", "must look like wss://"),
        ("wss://hub/a b", "must look like wss://"),
        ("wss://hub/a\\r\\nHost: x", "must look like wss://"),
        ("wss://hub/?x=1", "must look like wss://"),
        ("wss://[10.0.0.5]", "must look like wss://"),
        ("wss://hub:0", "port from 1 to 65535"),
        ("wss://hub:70000/x", "port from 1 to 65535"),
        ("wss://0.0.0.0/x", "that others can dial"),
        ("wss://me:SECRET@hub/x", "must not hold a user or password"),
    ],
)
def test_a_malformed_address_is_refused(tmp_path, address, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        settings(tmp_path, f'server: "{address}"', AdminSettings)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"websocket: {URL}", "websocket must be host:port"),
        ("websocket: 0.0.0.0:443\ncertificate: a.pem", "certificate needs 'key:' too"),
        ("websocket: 0.0.0.0:443\nkey: a.pem", "key needs 'certificate:' too"),
        ("certificate: a.pem\nkey: b.pem", "no effect without 'websocket:'"),
    ],
)
def test_half_of_the_servers_settings_is_refused(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        settings(tmp_path, text, ServerSettings)


def test_the_url_goes_into_the_kits_that_dial_and_only_those_get_a_new_format(tmp_path):
    def server_and_format(name, kind):
        kit = open_kit(tmp_path / "kits" / name, kind)
        return kit.server, json.loads((kit.directory / "kit.json").read_text())["format"]

    assert "needs 'websocket:'" in provisioned(tmp_path, f"url: '{URL}'")
    assert server_and_format("a", "site") == (URL, 2)
    assert server_and_format("hub", "server") == ("hub:8002", 1)
    assert "copy kit.json" in provisioned(tmp_path, "port: 8002")
    assert server_and_format("a", "site") == ("hub:8002", 1)


@pytest.mark.parametrize(
    ("keys", "complaint"), [("url: 'hub:443'", "'url:' must look like wss://"), (f"host: '{URL}'", "under 'url:'")]
)
def test_a_misplaced_address_in_a_project_is_refused(tmp_path, keys, complaint):
    with pytest.raises(ConfigError, match=complaint):
        provisioned(tmp_path, keys)

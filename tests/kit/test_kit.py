import json
import shutil
import subprocess
import sys

import pytest

from ccwf import ConfigError
from ccwf.kit.authority_store import AuthorityStore
from ccwf.kit.kit import expiry_warning, open_kit
from ccwf.kit.state import lock_state
from ccwf.trust.certificates import Authority, Identity, day


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("nowhere", "no such folder"), ("", "not a kit.*such as"), ("ca", "not a kit"), ("hub", "the server's kit")],
)
def test_the_wrong_folder_is_explained(hearts, name, complaint):
    with pytest.raises(ConfigError, match=complaint):
        hearts.open(name)


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("kit.json", {"format": 3, "root": 1}, "Upgrade ccwf"),
        ("keys.json", {"format": 2}, "Upgrade ccwf"),
        ("kit.json", {"root": "AAAA"}, "damaged"),
        ("kit.json", {"certificate": "AAAA"}, "damaged"),
        ("kit.json", {"server_key": ""}, "damaged"),
        ("keys.json", {"signing": "x"}, "damaged"),
        ("keys.json", {"curve": "AAAA"}, "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_named(hearts, file, change, complaint):
    path = hearts.out / "a" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=f"{file}.*{complaint}"):
        hearts.open("a")


def test_files_of_two_kits_do_not_make_one(hearts, other):
    shutil.copy(hearts.out / "a/keys.json", hearts.out / "b")
    with pytest.raises(ConfigError, match="do not match the certificate of b"):
        hearts.open("b")
    own, foreign = (json.loads((one.out / "a/kit.json").read_text()) for one in (hearts, other))
    (hearts.out / "a/kit.json").write_text(json.dumps(own | {"root": foreign["root"]}))
    with pytest.raises(ConfigError, match="another root"):
        hearts.open("a")


def test_an_expired_kit_says_so_and_provisioning_renews_it(hearts, monkeypatch):
    certify = AuthorityStore.certify
    with monkeypatch.context() as patch:
        patch.setattr(AuthorityStore, "certify", lambda self, signer, keys, days: certify(self, signer, keys, -2))
        hearts.provision(renew=True)
    with pytest.raises(ConfigError, match=r"certificate of a expired on \d{4}-.*ccwf provision"):
        hearts.open("a")
    hearts.provision()
    hearts.open("a")


def test_the_warning_starts_30_days_before_the_certificate_or_its_root_ends(hearts):
    identity = hearts.open("a").identity
    assert expiry_warning(identity, identity.expires - 31 * 86400) is None
    assert f"of a expires on {day(identity.expires)}" in expiry_warning(identity, identity.expires - 29 * 86400)
    short = Identity("a", identity.certificate, Authority("p", days=5).root, identity.key)
    assert "root" in expiry_warning(short, identity.expires - 730 * 86400)


def test_a_second_daemon_is_refused_until_the_first_is_killed(hearts):
    code = (
        "from ccwf.kit.kit import open_kit; from ccwf.kit.state import lock_state; kit = open_kit('a', 'site')\n"
        "with lock_state(kit, kit.directory): print(flush=True); input()"
    )
    kit = open_kit(hearts.out / "a", "site")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=hearts.out, **pipes) as first:
        assert first.stdout.readline()
        with pytest.raises(ConfigError, match="already running"), lock_state(kit, kit.directory):
            pass
        first.kill()
    for _ in range(2):
        with lock_state(kit, kit.directory):
            pass

import os
import shutil

import pytest
from click.testing import CliRunner

from ccwf import ConfigError
from ccwf.cli import kits
from ccwf.kit.authority_store import AuthorityStore
from ccwf.kit.kit import open_kit
from ccwf.trust.certificates import Root, expiry


def test_every_kit_knows_itself_and_the_server(hearts):
    hub = hearts.open("hub", "server")
    lead = hearts.open("lead@example.org", "admin")
    assert (lead.project, lead.server, lead.server_key) == ("hearts", "hub.example.org:8002", hub.identity.curve.public)
    assert lead.identity.signer == ("admin", "lead@example.org", "north", "lead")
    assert set(hearts.roster().members()) == {"a", "b", "lead@example.org"}


def test_all_is_private_whatever_the_umask(hearts):
    shutil.rmtree(hearts.out)
    before = os.umask(0)
    try:
        hearts.provision()
    finally:
        os.umask(before)
    for path in [hearts.out, *hearts.out.rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path


def test_running_again_changes_nothing(hearts):
    (hearts.out / "a/settings.yaml").write_text("max_jobs: 3\n")
    (hearts.out / "b/settings.example.yaml").unlink()
    (hearts.out / "hub/jobs.db").write_text("state")
    before = hearts.files()
    assert hearts.provision().count("kept ") == 5
    assert hearts.files() == before


def test_adding_a_site_changes_only_the_roster_and_a_running_server_sees_it(hearts):
    roster = hearts.roster()
    before = hearts.files()
    hearts.add("{name: c, type: site}")
    assert "copy roster.json" in hearts.provision()
    assert {path.name for path in before if path.read_bytes() != before[path]} == {"roster.json", "authority.json"}
    assert roster.by_key(hearts.open("c").identity.curve.public).name == "c"


def test_a_removed_participant_leaves_the_roster_keeps_its_folder_and_can_return(hearts):
    roster = hearts.roster()
    before = hearts.open("b").identity
    hearts.edit("  - {name: b", "  #- {name: b")
    assert "removed  b" in hearts.provision()
    assert roster.by_key(before.curve.public) is None
    assert hearts.open("b").identity.certificate == before.certificate
    hearts.edit("#-", "-")
    assert "with its old keys" in hearts.provision()
    assert roster.by_key(before.curve.public).name == "b"


@pytest.mark.parametrize("cause", ["org", "role", "flag", "expiry"])
def test_a_renewal_gives_a_new_certificate_for_the_same_keys(hearts, cause):
    if cause == "expiry":
        hearts.edit("participants:", "valid_days: 29\nparticipants:")
        hearts.provision(renew=True)
        hearts.edit("valid_days: 29\n", "")
    before = hearts.open("lead@example.org", "admin").identity
    hearts.edit(*{"org": ("north", "east"), "role": ("role: lead", "role: member")}.get(cause, ("", "")))
    assert "renewed" in hearts.provision(renew=cause == "flag")
    after = hearts.open("lead@example.org", "admin").identity
    member = hearts.roster().members()["lead@example.org"]
    assert after.certificate != before.certificate
    assert (after.curve, after.key.public_key(), after.root) == (before.curve, before.key.public_key(), before.root)
    assert (member.org, member.role, member.expires) == (after.signer.org, after.signer.role, after.expires)


def test_a_root_near_its_end_is_renewed_and_old_kits_still_pass(hearts):
    old = hearts.open("a").identity
    ca = AuthorityStore(hearts.out, "hearts")
    ca.authority.renew(100)
    ca.save()
    assert "renewed" in hearts.provision()
    root = hearts.open("a").identity.root
    assert expiry(root) > old.expires
    assert Root(root).identify(old.certificate)[0].name == "a"


def test_a_new_address_reaches_every_kit(hearts):
    hearts.edit("host: hub.example.org, port: 8002", "host: 'fd00::5', port: 9000")
    assert hearts.provision().count("updated ") == 4
    assert hearts.open("a").server == "[fd00::5]:9000"


def test_a_kit_that_left_for_its_owner_keeps_its_keys_and_gets_only_public_files(hearts, tmp_path):
    key = hearts.open("a").identity.curve.public
    owned = (hearts.out / "a").rename(tmp_path / "owned")
    hearts.provision(renew=True)
    assert [path.name for path in (hearts.out / "a").iterdir()] == ["kit.json"]
    shutil.copy(hearts.out / "a/kit.json", owned)
    assert open_kit(owned, "site").identity.expires == hearts.roster().by_key(key).expires


def test_replacing_shuts_the_old_keys_out_and_keeps_the_settings(hearts):
    roster = hearts.roster()
    old = hearts.open("a").identity.curve.public
    (hearts.out / "a/settings.yaml").write_text("max_jobs: 3\n")
    hearts.provision(replace=["a", "hub"])
    assert roster.by_key(old) is None
    assert roster.by_key(hearts.open("a").identity.curve.public).name == "a"
    assert hearts.open("b").server_key == hearts.open("hub", "server").identity.curve.public
    assert (hearts.out / "a/settings.yaml").read_text() == "max_jobs: 3\n"


def test_a_run_that_was_interrupted_is_completed_by_the_next(hearts, monkeypatch):
    hearts.add("{name: c, type: site}")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AuthorityStore, "save", lambda self: 1 / 0)
        hearts.provision()
    hearts.provision()
    assert hearts.roster().by_key(hearts.open("c").identity.curve.public).name == "c"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda own, other: own.edit("name: hearts", "name: lungs"), "belongs to the project 'hearts'"),
        (lambda own, other: shutil.rmtree(own.out / "ca"), "holds kits but not the ca/"),
        (lambda own, other: shutil.copy(other.out / "ca/authority.json", own.out / "ca"), "from another root"),
        (lambda own, other: (own.out / "ca/authority.json").write_text("{"), "damaged"),
        (lambda own, other: own.edit("name: a,", "name: A,"), "was provisioned as 'a'"),
    ],
)
def test_a_folder_that_does_not_fit_the_project_is_refused_untouched(hearts, other, spoil, complaint):
    spoil(hearts, other)
    before = hearts.files()
    with pytest.raises(ConfigError, match=complaint):
        hearts.provision(renew=True)
    assert hearts.files() == before


def test_replacing_an_unknown_name_is_refused(hearts):
    with pytest.raises(ConfigError, match="Did you mean 'hub'"):
        hearts.provision(replace=["hubb"])


def test_the_commands_print_what_they_did_and_who_must_hold_the_root(hearts, tmp_path):
    assert "c.csr" in CliRunner().invoke(kits.keygen, ["c", "-o", str(tmp_path / "c")]).output
    output = CliRunner().invoke(kits.provision, [str(hearts.file), "-o", str(hearts.out), "--replace", "a"]).output
    assert "replaced" in output and "ccwf server" in output and "server's operator" in output

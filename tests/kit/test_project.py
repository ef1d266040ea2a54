import json

import pytest

from ccwf import ConfigError
from ccwf.kit.project import read_project
from ccwf.kit.provision import provision

NVFLARE = """\
api_version: 3
name: example_project
description: a project in NVFlare's shape
participants:
  - name: hub.example.org
    type: server
    org: north
    fed_learn_port: 9002
    admin_port: 9003
    host_names: [localhost, 127.0.0.1]
  - {name: 007, type: client, org: no}
  - {name: admin@example.org, type: admin, org: north, role: project_admin}
builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
    args: {template_file: [master_template.yml]}
"""


def test_nvflares_project_file_is_read_with_a_note_on_what_is_ignored(tmp_path):
    path = tmp_path / "project.yml"
    path.write_text(NVFLARE)
    project = read_project(path)
    assert (project.server, project.participants[1].signer) == ("hub.example.org:9002", ("site", "007", "no", ""))
    assert ":13: builders is ignored" in "".join(project.notes)
    path.write_text(NVFLARE.replace("hub.example.org", "server\n    default_host: 10.0.0.5"))
    assert read_project(path).server == "10.0.0.5:9002"


def read(tmp_path, *changes):
    text = NVFLARE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    (tmp_path / "project.yml").write_text(text)
    return read_project(tmp_path / "project.yml")


@pytest.mark.parametrize(
    ("connect_to", "address"),
    [
        ("inner.example.org", "inner.example.org:9002"),
        ("{host: 'fd00::5', port: 7002, connection_security: clear}", "[fd00::5]:7002"),
        ("{name: hub.example.org, port: 7002}", "hub.example.org:7002"),
        ("{host: inner, port: 0}", "inner:9002"),
        ("{name: relay-1, host: inner}", "wss://hub.example.org/ccwf"),
        ("null", "wss://hub.example.org/ccwf"),
    ],
)
def test_a_site_may_reach_the_server_at_an_address_of_its_own(tmp_path, connect_to, address):
    read(tmp_path, ("org: no}", f"connect_to: {connect_to}}}"), ("admin_port: 9003", "url: wss://hub.example.org/ccwf"))
    provision(tmp_path / "project.yml", tmp_path / "kits")
    kits = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("kits/*/kit.json")}
    assert (kits["007"]["server"], kits["007"]["format"]) == (address, 2 if "wss:" in address else 1)
    assert kits["admin@example.org"]["server"] == "wss://hub.example.org/ccwf"


def test_an_overseer_a_relay_and_a_standby_server_get_no_kit(tmp_path):
    others = "{name: o, type: overseer, port: 8443}", "{name: r, type: relay}", "{name: spare, type: server}"
    project = read(tmp_path, ("builders:", "".join(f"  - {entry}\n" for entry in others) + "builders:"))
    assert [participant.signer.kind for participant in project.participants] == ["server", "site", "admin"]
    assert (project.server, sum("gets no kit" in note for note in project.notes)) == ("hub.example.org:9002", 3)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("org: no}", "enable_byoc: true}", "owner approves every job"),
        ("org: no}", "listening_host: {port: 8100}}", "opens no port"),
        ("org: no}", "resource: {gpus: 2}}", "no GPUs or memory are reserved"),
        ("org: no}", "cc_config: site.yml}", "nothing is attested"),
        ("org: no}", "colour: red}", "'colour' is ignored"),
        ("description:", "allow_error_sending: true\ndescription:", "only if its owner sets the policy share_logs"),
        ("description:", "connection_security: clear\ndescription:", "every connection is encrypted"),
        ("description:", "studies: {lungs: {admins: []}}\ndescription:", "no admin is confined"),
        ("workspace.WorkspaceBuilder", "he.HEBuilder", "no keys for homomorphic encryption"),
        ("{template_file", "{agent: {sp_end_point: 'far:1:2'}, a", "the server's address is hub.example.org:9002"),
        ("role: project_admin", "role: lead, connect_to: {port: 9003}", "must lead to the server's 9002"),
    ],
)
def test_a_key_that_changes_no_kit_gets_a_note(tmp_path, old, new, words):
    assert any(words in note for note in read(tmp_path, (old, new)).notes)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("org: no}", "requset: a.csr}", "Did you mean 'request'"),
        ("org: no}", "policy: {code: builtin}}", "owner writes its policy"),
        ("description:", "edge: {depth: 2}\ndescription:", "no tree of relays"),
    ],
)
def test_nvflares_file_may_have_any_key_but_one_that_was_meant_to_count(tmp_path, old, new, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, (old, new))


def test_an_include_stands_for_its_files_entries_and_the_later_entry_wins(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/site.yml").write_text("include: org.yml\nname: loses")
    (tmp_path / "parts/org.yml").write_text("org: south\ntype: client")
    (tmp_path / "name.yml").write_text("name: wins")
    site = "{name: 007, type: client, org: no}", "{org: loses, include: parts/site.yml, name: b}"
    project = read(tmp_path, site, ("builders:", "include: [name.yml]\nbuilders:"))
    assert (project.name, project.participants[1].signer) == ("wins", ("site", "b", "south", ""))


@pytest.mark.parametrize("name", ["../private.yml", "{outside}/private.yml", "link.yml", "parts/site.yml"])
def test_an_include_reads_nothing_outside_the_projects_folder(tmp_path, name):
    (tmp_path / "private.yml").write_text("org: secret")
    home = tmp_path / "project"
    (home / "parts").mkdir(parents=True)
    (home / "parts/site.yml").write_text("include: ../../private.yml")
    (home / "link.yml").symlink_to(tmp_path / "private.yml")
    with pytest.raises(ConfigError, match="from outside"):
        read(home, ("org: no}", f"include: '{name.format(outside=tmp_path)}'}}"))


def test_includes_that_multiply_are_refused(tmp_path):
    for level in range(5):
        (tmp_path / f"{level}.yml").write_text(f"include: [{f'{level + 1}.yml, ' * 9}]" if level < 4 else "a: b")
    with pytest.raises(ConfigError, match="more than 1,000 includes"):
        read(tmp_path, ("builders:", "include: 0.yml\nbuilders:"))


def test_an_org_is_the_same_however_its_accents_are_encoded(hearts):
    hearts.edit("north", '"Zu\\u0308rich"')
    assert read_project(hearts.file).participants[1].signer.org == "Z\xfcrich"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("name: hearts", "", "needs a 'name:'"),
        ("name: hearts", "name: hearts\nvalid_day: 3", ":2: .*'valid_days'"),
        ("participants:", "participant:", "needs 'participants:'"),
        ("b, type: site", "b, type: server", "exactly one .* not 2"),
        ("b, type: site", "b, type: clinet", ":5: the type 'clinet'"),
        ("name: b,", "name: b, colour: red,", "no key 'colour'"),
        ("name: b,", "name: b, connect_to: 'inner:8002',", ":5: connect_to must give a name or an IP address"),
        ("name: b,", "name: b, connect_to: [inner],", ":5: host must be text"),
        ("name: b,", "name: b, connect_to: {prot: 1},", "Did you mean 'port'"),
        ("name: b,", "name: b, include: b.yml,", ":5: cannot include 'b.yml': there is no such file"),
        ("name: b,", "name: b, include: {a: b},", "include must name a file"),
        ("name: b,", "name: b, include: project.yml,", "a file includes itself"),
        ("b, type: site", "b", "needs 'type:'"),
        ("name: b,", "", "needs a 'name:'"),
        ("name: b,", "name: A,", "is taken"),
        ("name: b,", "name: ../b,", "holds '/'"),
        ("name: b,", "name: best,", "reserved"),
        ("name: b,", "name: b, role: lead,", "no key 'role'"),
        ("name: b,", "name: b, request: b.csr,", ":5: .*no such file"),
        ("name: hub", "name: CA", "reserved"),
        ("lead@example.org", "submitter", "reserved"),
        ("lead@example.org", "Any", "reserved"),
        (", role: lead", "", "needs a 'role:'"),
        ("role: lead", "role: leed", "Did you mean 'lead'"),
        ("org: north, role: lead", "role: org_admin", "needs an 'org:'"),
        ("hub.example.org", "hub.example.org:8002", "'port:'"),
        ("hub.example.org", "0.0.0.0", "can dial"),
        ("8002", "80020", "at most 65535"),
        ("8002", "8002, fed_learn_port: 1", "only one"),
    ],
)
def test_a_fault_is_named(hearts, old, new, complaint):
    hearts.edit(old, new)
    with pytest.raises(ConfigError, match=complaint):
        read_project(hearts.file)

import pytest

from ccwf import ConfigError
from ccwf.kit.project import read_project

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
        ("b, type: site", "b, type: overseer", ":5: the type 'overseer'"),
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

import re
from pathlib import Path

import pytest

from ccwf import ConfigError
from ccwf.kit.settings import AdminSettings, ServerSettings, SiteSettings, load_settings
from ccwf.protocol.policy import SecureRule, SiteRules


@pytest.fixture
def read(tmp_path):
    def read(text, kind=SiteSettings):
        (tmp_path / "settings.yaml").write_text(text)
        return load_settings(tmp_path, kind)

    return read


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [("a", "site", SiteSettings), ("hub", "server", ServerSettings), ("lead@example.org", "admin", AdminSettings)],
)
def test_a_new_kits_file_sets_nothing_and_shows_every_key_in_working_form(hearts, name, kind, settings):
    kit = hearts.open(name, kind)
    path = hearts.out / name / "settings.yaml"
    path.write_text(path.with_name("settings.example.yaml").read_text())
    assert load_settings(kit.directory, settings) == settings()
    path.write_text(re.sub(r"(?m)^( *)#(?=\w)", r"\1", path.read_text()))
    assert all(f"\n{key}:" in path.read_text() for key in settings.__struct_fields__)
    assert getattr(load_settings(kit.directory, settings), "policy", SiteRules()) == SiteRules()


def test_a_missing_or_empty_file_means_the_defaults(tmp_path, read):
    assert load_settings(tmp_path, SiteSettings) == read("") == read("---\n# nothing\n") == SiteSettings()


def test_a_policy_is_read_as_written(read):
    text = f"policy:\n  submitters: [no, 007]\n  code: {'AB' * 32}\n  download: []\n  share_logs: no\n  unsealed: true"
    assert read(text).policy == SiteRules(("no", "007"), ("ab" * 32,), True, False, (), False)


@pytest.mark.parametrize("rule", SiteRules.__struct_fields__)
@pytest.mark.parametrize("value", ["", "null", "~"])
def test_a_rule_with_no_value_is_refused(read, rule, value):
    with pytest.raises(ConfigError, match=f":2: {rule} has no value"):
        read(f"policy:\n  {rule}: {value}\n")


def test_all_faults_come_at_once_with_lines_and_suggestions(read):
    with pytest.raises(ConfigError) as caught:
        read("max_job: 2\npolicy:\n  submiters: [a]\n  code: [abc]\nshare_logs: false\n")
    expected = [":1: .*'max_jobs'", ":3: .*'submitters'", ":4: .*64 hex", ":5: .*under 'policy:'"]
    assert all(re.search(*pair) for pair in zip(expected, caught.value.faults, strict=True))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("policy: strict", "must be a mapping"),
        ("- policy: {}", "must be a mapping"),
        ("policy: {submitters: [any, a]}", "with no list"),
        ("policy: {download: Any.}", "exactly 'download: any'"),
        ("policy: {download: [Submitter]}", "exactly 'submitter'"),
        ("policy: {submitters: a b}", "holds ' '"),
        ("policy: {code: []}\npolicy: {}", "given twice"),
        ("data:\n  digits: /x\n  submitters: a", "under 'policy:'"),
        ("data: ''", "must be a path"),
        ("max_jobs: 0", "at least 1"),
        ("bind: localhost:1", "a site's settings.yaml has no key"),
        ("server: hub", "host:port"),
        ("server: tcp://hub:1", "host:port"),
        ("server: fd00::5:8002", "host:port"),
        ("server: 10.0.0.256:1", "host:port"),
        ("server: hub:65536", "1 to 65535"),
        ("server: hub:0", "1 to 65535"),
        ("server: 0.0.0.0:1", "can dial"),
        ("listen: 0.0.0.0:8100", "advertise"),
        ("listen: '[::]:8100'", "advertise"),
        ("advertise: a:1", "without 'listen:'"),
    ],
)
def test_what_cannot_be_meant_is_refused(read, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(text)


def test_the_servers_settings_take_ipv6_and_a_bounded_bundle_size(read):
    assert read("bind: '[::]:8002'\nmax_bundle_mib: 8", ServerSettings) == ServerSettings("[::]:8002", 8)
    with pytest.raises(ConfigError, match="at most 512"):
        read("max_bundle_mib: 513", ServerSettings)


def test_data_paths_start_from_the_kit_or_the_home_folder(read, tmp_path):
    assert read("data: tables").data_for("any job") == str(tmp_path / "tables")
    settings = read("data: {a: ~/a, b: /srv/b}")
    assert [settings.data_for(job) for job in "abc"] == [str(Path.home() / "a"), "/srv/b", None]


def test_a_policy_behind_a_broken_link_or_in_a_misnamed_file_is_not_skipped(tmp_path):
    (tmp_path / "settings.yaml").symlink_to("gone")
    with pytest.raises(ConfigError, match="no such file"):
        load_settings(tmp_path, SiteSettings)
    (tmp_path / "settings.yml").write_text("policy: {code: []}")
    with pytest.raises(ConfigError, match="would be ignored"):
        load_settings(tmp_path, SiteSettings)


def test_the_settings_for_tables_are_read_as_written(read):
    table = read('table:\n  separator: "\\t"\n  skip: 2\n  missing: [no, NULL, -99]\n  header: [age, 1]').table
    assert (table.separator, table.skip, table.missing, table.header) == ("\t", 2, ("no", "NULL", -99), ("age", "1"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("table: {seperator: x}", "Did you mean 'separator'"),
        ("table: {separator: tab}", "one character"),
        ("table: {encoding: ansi1}", "encoding must be"),
        ("table: {decimal: comma}", "decimal must be"),
        ("table: {decimal: ,}", "decimal"),
        ("table: {separator: ;, decimal: ,, skip: 1}", "settings.yaml:1"),
        ("table: patients.csv", "must be a mapping"),
        ("skip: 2", "Indent it under 'table:'"),
    ],
)
def test_a_wrong_setting_for_tables_is_refused(read, text, words):
    with pytest.raises(ConfigError, match=words):
        read(text)


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("false", None),
        ("true", SecureRule()),
        ("Yes", SecureRule()),
        ("{}", SecureRule()),
        ("{colluders: 2}", SecureRule(2)),
        ("\n    sites: [no, b, c]", SecureRule(1, ("no", "b", "c"))),
    ],
)
def test_the_rule_secure_is_a_boolean_or_a_mapping(read, text, rule):
    assert read(f"policy:\n  secure: {text}\n").policy.secure == rule


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("2", "must be true, false, or a mapping"),
        ("[a, b, c]", "must be true, false, or a mapping"),
        ("{colluder: 2}", "Did you mean 'colluders'"),
        ("{colluders: 0}", "at least 1"),
        ("{colluders: }", "has no value"),
        ("{sites: }", "has no value"),
        ("{sites: [a, b, b]}", "'b'"),
        ("{colluders: 2, sites: [a, b, c]}", "at least 4 sites"),
    ],
)
def test_a_slip_in_the_rule_secure_never_weakens_it(read, text, complaint):
    with pytest.raises(ConfigError, match=f":2: .*{complaint}"):
        read(f"policy:\n  secure: {text}\n")

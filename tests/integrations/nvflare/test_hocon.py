import json

import pytest

import ccwf
from ccwf.config.tree import Findings, Node
from ccwf.config.typed_values import read
from ccwf.integrations.nvflare.syntax.files import read_file
from ccwf.integrations.nvflare.syntax.substitutions import Substitutions


@pytest.fixture
def parse(tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    (tmp_path / "outside.conf").write_text("secret = 1")
    (folder / "inside.conf").write_text("b = 2")
    (folder / "link.conf").symlink_to(tmp_path / "outside.conf")

    def parse(text, name="a.conf"):
        (folder / name).write_text(text.replace("PARENT", str(tmp_path)))
        findings = Findings(strict=True)
        file = Substitutions(read_file(folder / name, folder, findings), findings)
        entries = file.resolved()
        values = read(file.expand(Node(entries, ""), entries), object, "", findings)
        findings.raise_faults()
        return values

    return parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a = 1, b: x y # note\nc { d = null } // note", {"a": 1, "b": "x y", "c": {"d": None}}),
        ('a.b = 1\na { c = 2 }\n"d.e" = 3', {"a": {"b": 1, "c": 2}, "d.e": 3}),
        ("a = [1, 2,\n 3\n]\na += [4]\na = ${a} [5]\nb += [1]", {"a": [1, 2, 3, 4, 5], "b": [1]}),
        ("a = ${b} { y = 2 }\nb { x = 1 }\nc = ${a.x}", {"a": {"x": 1, "y": 2}, "b": {"x": 1}, "c": 1}),
        ("a = 1\na = ${?PATH}\nb = ${?PATH}", {"a": 1}),
        ('a = """x\n"y""""\nb = "\\té"\nc = "\\.bias"', {"a": 'x\n"y"', "b": "\té", "c": r"\.bias"}),
        ("a = grpc://host:1/x", {"a": "grpc://host:1/x"}),
        ('a { include required(file("inside.conf")) }', {"a": {"b": 2}}),
        ('n = 2\nt = true\na = "{n}"\nb = "-n {n} {t}"', {"n": 2, "t": True, "a": 2, "b": "-n 2 True"}),
        ('"@c" { x = "{n}" }\nn = 1\na = "{@c:n=5}"', {"@c": {"x": 1}, "n": 1, "a": {"x": 5}}),
    ],
)
def test_values_are_what_the_format_says(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("b = true\na = x${b}", "xTrue"),
        ("b = 1e-3\na = --lr ${b} --fast true", "--lr 0.001 --fast True"),
        ("b = null\na = x${b}", "x"),
        ("a = [1]\na += 2", 2),
        ("a = x\na += y", "x y"),
        ("a = x\na += --lr 0.5", "x --lr 0.5"),
        ("a = [1]\na += [2]", [1, 2]),
        ("a = [1]\na += [2] [3]", [1, 2, 3]),
        ("a = x\nb = y\na += ${b} z", "y z"),
        ("a = x ${?unset} y", "x y"),
        ('a = """x""" y', "xy"),
        ('b { "c.d" = 1 }\na = ${b."c.d"}', 1),
        ("a = , b = 1", ""),
        ("a =\n  x\nb = 1", "x"),
        ("a { b =\n}", {"b": ""}),
        ("a = /x//y", "/x//y"),
        ("a = 1//y", 1),
        ("a = [010, -01.50, 0x10, 1., ~, yes, TRUE]", [10, -1.5, "0x10", "1.", "~", "yes", True]),
        (r'a = "\u00e9\#\/"', r"\u00e9#\/"),
        ("a = x \\\n  y", "x y"),
        ('a = ["", 1]', [1]),
        ("a = [{x = 1} {y = 2}]", [{"x": 1, "y": 2}]),
    ],
)
def test_hocon_is_read_as_pyhocon_reads_it(parse, text, value):
    """The values are those of pyhocon 0.3.63."""
    assert parse(text)["a"] == value


def test_yaml_is_read_as_omegaconf_reads_it(parse):
    values = parse("a: [no, On, 010, 1_000, 1:30, 1e-3, 0o7, 'no', ~]\nb: yes\nc: -b ${b}", "a.yml")
    assert values == {"a": [False, True, 8, 1000, 90, 0.001, "0o7", "no", None], "b": True, "c": "-b True"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("--lr {lr:.3f} --n {plan[sizes][1]:03d} {name!r}", "--lr 0.100 --n 007 'x'"),
        ('--options {{"lr":{lr}}}', '--options {"lr":0.1}'),
        ('--options {"a":{"b":1}}', '--options {"a":{"b":1}}'),
        ("-s {SITE_NAME}", "-s {SITE_NAME}"),
        ("-x {lr.__class__} {lr:99999}", "-x {lr.__class__} {lr:99999}"),
    ],
)
def test_a_variable_within_text_is_formatted_as_by_nvflare(parse, text, value):
    document = {"lr": 0.1, "plan": {"sizes": [1, 7]}, "name": "x", "SITE_NAME": "mine", "a": text}
    assert parse(json.dumps(document), "a.json")["a"] == value


def test_the_later_of_two_keys_wins_in_json(parse):
    assert parse('{"a": {"x": 1}, "a": {"y": ["", 2]}}', "a.json") == {"a": {"y": ["", 2]}}


def test_json_is_read_as_json_is(parse):
    document = {"a.b": [1.5e-3, None, True, {"c": "007 // \\ \U0001f600"}], "": {}, "include": "no"}
    assert parse(json.dumps(document, indent="\t"), "a.json") == document


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('include "../outside.conf"', "outside the job folder"),
        ('include "../job/inside.conf"', "outside the job folder"),
        ('include file("PARENT/outside.conf")', "outside the job folder"),
        ('include "link.conf"', "outside the job folder"),
        ('include "file://PARENT/outside.conf"', "outside the job folder"),
        ('include url("file://PARENT/outside.conf")', "only a file of the job folder"),
        ('include package("json:a.conf")', "only a file of the job folder"),
        ('include "a.conf"', "includes itself"),
        ('include "missing.conf"', "no such file"),
        ("a =\nb = 1", "'a' has no value"),
        ('a = # none\n\n  b."c" += x', "'a' has no value"),
        ("a = ${PATH}", "reads no environment variable"),
        ('a = "-p {$PATH}"', "reads no environment variable"),
        ('a = "-p ${secret:KEY}"', "refers to a secret"),
        ("a = ${b}, b = ${a}", "in a circle"),
        ('a = "{a}"', "in a circle"),
        ("a0 = x, " + ", ".join(f"a{n + 1} = ${{a{n}}}${{a{n}}}" for n in range(24)), "expand to too much"),
        ("a = " + "[" * 5000, "nested more than"),
        ('rate = 1, a = "{rat}"', "no variable 'rat'. Did you mean 'rate'?"),
        ('n = {m = 1}, a = "{n.m}"', "no variable 'n.m'"),
        ('n = x, a = "-n {n:.2f}"', "does not fit the value of 'n'"),
        ("a = --wait 10s", "reads '10s' as a length of time"),
        ("a = --epochs 5 ${first}", "garbles the text around '5'"),
        ("a = null.pt", "garbles the text around 'null'"),
        ("a = [1] x", "cannot be joined"),
        ('a = "open', "not valid HOCON"),
        ("a { b = 1", "not valid HOCON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_reaches_nothing_outside_the_folder_and_each_fault_has_its_line(parse, text, fault):
    with pytest.raises(ccwf.ConfigError, match=r"a\.conf:2: ") as caught:
        parse(f"first = 1\n{text}")
    assert fault in str(caught.value)

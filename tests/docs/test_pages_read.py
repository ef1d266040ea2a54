"""What can be checked without running a page: its links, the commands that it only shows, and gaps."""

import inspect
import json
import re
from urllib.parse import unquote

import click
import pytest

import ccwf
from ccwf.admin.commands import COMMANDS
from ccwf.cli import main
from ccwf.config.arguments import declared
from ccwf.controllers import CrossSiteEval, Cyclic, FedAvg, Swarm
from ccwf.kit.settings import ServerSettings, SiteSettings
from ccwf.owner.commands import COMMANDS as OWNER_COMMANDS
from ccwf.protocol.policy import SiteRules
from tests.docs.pages import JOB_READMES, MANUAL, blocks, ccwf_commands, prose
from tests.docs.reader import load_yaml
from tests.end_to_end.harness import ROOT

PAGES = [*MANUAL, *JOB_READMES]
TEXT = {".py", ".md", ".yaml", ".html", ".js", ".sbatch"}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]


def undocumented(names, page):
    text = (ROOT / "docs/reference" / page).read_text()
    return [name for name in names if not re.search(rf"`{name}[`(]", text)]


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    # A template is not whole until `ccwf new` writes it.
    for page in [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("jobs/*/README.md")]:
        for link in links(page):
            name, _, anchor = unquote(link).partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_index_lists_every_page_once():
    index = ROOT / "docs/README.md"
    pages = [page.relative_to(index.parent) for page in MANUAL[1:] if page != index]
    assert {str(page.parent) for page in pages} == {"tutorials", "how-to", "reference", "explanation"}
    assert sorted(re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", prose(index))) == sorted(map(str, pages))


def test_the_paths_in_the_manual_that_other_files_name_exist():
    folders = ("ccwf", "controllers", "executors", "jobs", "tests", "docs")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in TEXT]
    named = {
        name
        for path in [*files, ROOT / "Makefile", ROOT / "Dockerfile"]
        for name in re.findall(r"(?<![\w/])docs/[\w./-]+\.(?:md|yaml|sbatch)", path.read_text(errors="replace"))
    }
    assert "docs/reference/wire.md" in named
    assert [name for name in sorted(named) if not (ROOT / name).exists()] == []


def test_the_commands_in_blocks_parse():
    commands = [words for page in PAGES for block in blocks(page) for words in ccwf_commands(block.text)]
    for name, *arguments in commands:
        main.commands[name].make_context(name, arguments).close()
    assert ["site", "/var/lib/ccwf/north"] in commands  # from the systemd unit, which is not run


def test_the_commands_and_options_in_sentences_exist():
    for page in PAGES:
        for name, rest in re.findall(r"`ccwf ([a-z]+)([^`]*)`", prose(page)):
            assert name in main.commands, page
            known = {"--help", *(option for param in main.commands[name].params for option in param.opts)}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= known, page


def test_every_command_and_option_is_documented():
    text = "".join(page.read_text() for page in MANUAL)
    wanted = [*(f"`ccwf {name}" for name in main.commands), *(f"`{name}" for name in (*COMMANDS, *OWNER_COMMANDS))]
    assert [words for words in wanted if words not in text] == []
    options = [param for command in main.commands.values() for param in command.params]
    spellings = [param.opts for param in options if isinstance(param, click.Option)]
    assert [names for names in spellings if not any(re.search(rf"[` ]{name}\b", text) for name in names)] == []


def test_the_files_that_are_only_shown_are_valid(tmp_path):
    for block in (block for page in MANUAL for block in blocks(page) if block.excuse):
        if block.language == "json":
            assert isinstance(json.loads(block.text), dict)
        elif block.text.startswith("# /etc/prometheus/"):
            continue  # tests/daemons gives these to Prometheus's own programs
        elif block.language == "yaml" or block.file:
            assert block.file, f"{block.place} does not name its file"
            (path := tmp_path / block.file[0]).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.text)
            assert block.language == "python" or load_yaml(path)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_block_escapes_the_reader(page):
    assert not re.search(r"```|~~~|<!-- not run", prose(page))


@pytest.mark.parametrize("workflow", [Swarm, Cyclic, FedAvg, CrossSiteEval])
def test_every_argument_of_a_workflow_is_documented(workflow):
    assert undocumented(declared(workflow), "workflows.md") == []


def test_the_python_api_and_the_settings_are_documented():
    assert undocumented((name for name in vars(ccwf.Admin) if name[0] != "_"), "python.md") == []
    assert undocumented(inspect.signature(ccwf.simulate).parameters, "python.md") == []
    assert undocumented(inspect.signature(ccwf.Result).parameters, "jobs.md") == []
    for settings in (SiteSettings, ServerSettings, SiteRules):
        assert undocumented(settings.__struct_fields__, "kits.md") == []

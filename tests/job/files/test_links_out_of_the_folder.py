"""A job may share code with others through a link, as long as the link stays within its git working tree."""

import shutil
from pathlib import Path

import pytest

import ccwf
from ccwf.job.files.bundle import files_of
from ccwf.job.files.shipping import check_and_pack

JOB = "executor: {script: custom/train.py}\nmodel: '{data}/init.npz'\nworkflows: [{use: swarm}]\n"


class Tree:
    """A git working tree whose job `jobs/a` has the link `custom`, to `shared/code`."""

    def __init__(self, path):
        self.path = path
        self.job = path / "jobs/a"
        self.add(".git/HEAD")
        self.add("jobs/a/job.yaml", JOB)
        self.add("shared/code/train.py", "import ccwf.client\n")
        self.link("jobs/a/custom", "shared/code")

    def add(self, name, text=""):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def link(self, name, target):
        (self.path / name).symlink_to(self.path / target)

    def shipment(self):
        return check_and_pack(self.job, {})[1]

    def extras(self):
        return files_of(self.shipment().bundle.data).keys() - {"job.yaml", "custom/train.py"}

    def faults(self):
        with pytest.raises(ccwf.ConfigError) as caught:
            self.shipment()
        return caught.value.faults


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "repository")


def test_shared_code_travels_and_check_says_where_it_comes_from(tree):
    tree.add("shared/code/nets/unet.py")
    tree.add("shared/unrelated.py")
    assert tree.extras() == {"custom/nets/unet.py"}
    lines = list(tree.shipment().contents(whole=True))
    heading = lines.index(f"of these, brought in by a link to {tree.path / 'shared/code'}:")
    assert lines[heading + 1 :] == ["  custom/nets/unet.py", "  custom/train.py"]


def test_without_a_working_tree_the_link_is_refused(tree):
    shutil.rmtree(tree.path / ".git")
    assert any("custom: this link leads out of the job folder" in fault for fault in tree.faults())


@pytest.mark.parametrize("link", ["jobs/a/notes.txt", "shared/code/notes.txt"])
def test_a_link_that_leaves_the_working_tree_is_refused_behind_another_too(tree, link):
    tree.add("../notes.txt")
    tree.link(link, "../notes.txt")
    (fault,) = tree.faults()
    assert "notes.txt: this link leads out of the job folder" in fault


@pytest.mark.parametrize(
    ("git_ignore", "lines", "kept"),
    [
        (".gitignore", "*.txt", set()),
        (".gitignore", "/shared/code/a.txt", {"custom/sub/a.txt"}),
        (".gitignore", "/a.txt\n/custom/a.txt\n/sub/", {"custom/a.txt", "custom/sub/a.txt"}),
        ("shared/.gitignore", "code/sub/", {"custom/a.txt"}),
        ("shared/code/.gitignore", "/a.txt", {"custom/sub/a.txt"}),
        ("jobs/a/.gitignore", "/custom/sub/", {"custom/a.txt"}),
        ("../.gitignore", "*.txt", {"custom/a.txt", "custom/sub/a.txt"}),
    ],
)
def test_git_ignores_hold_behind_the_link_by_the_real_paths(tree, git_ignore, lines, kept):
    tree.add("shared/code/a.txt")
    tree.add("shared/code/sub/a.txt")
    tree.add(git_ignore, lines)
    assert tree.extras() == kept


@pytest.mark.parametrize(
    ("folder", "lines"), [("shared", "code/sub/"), ("shared/code", "/sub/logins.py"), (".", "logins.py")]
)
def test_what_another_folders_ccwfignore_keeps_back_does_not_travel_by_a_link(tree, folder, lines):
    tree.add("shared/code/sub/logins.py")
    tree.add(f"{folder}/.ccwfignore", lines)
    tree.link("jobs/a/plain.py", "shared/code/sub/logins.py")
    assert tree.extras() == set()
    tree.add("jobs/a/.ccwfignore", "!custom/sub/logins.py")
    assert tree.extras() == {"custom/sub/logins.py"}


def test_the_other_rules_hold_behind_the_link(tree):
    for name in (".env", "try.ipynb", "run.log", "rows.csv"):
        tree.add(f"shared/code/{name}")
    assert tree.extras() == {"custom/rows.csv"}
    assert "submit refuses custom/rows.csv" in tree.shipment().refusals()[0]


@pytest.mark.parametrize("link", ["jobs/a/plain.txt", "shared/code/plain.txt"])
@pytest.mark.parametrize("target", [".env", ".git/HEAD", ".private/a.txt", "data/a.txt", "env/a.txt", "try.ipynb"])
def test_a_link_does_not_rename_what_would_be_left_out(tree, link, target):
    tree.add(".gitignore", "/data/")
    tree.add("env/pyvenv.cfg")
    tree.add(target)
    tree.link(link, target)
    assert tree.extras() == set()


def test_a_script_behind_a_link_to_an_ignored_directory_is_let_in_by_the_line_that_is_named(tree):
    tree.add(".gitignore", "shared/")
    tree.add("shared/code/other.py")
    (fault,) = tree.faults()
    assert "add the line '!custom/train.py' to .ccwfignore" in fault
    tree.add("jobs/a/.ccwfignore", "!custom/train.py")
    assert tree.extras() == set()


def test_a_link_into_a_kit_is_refused(tree):
    tree.add("kits/bern/kit.json", '{"server_key": ""}')
    tree.add("kits/bern/jobs/notes.txt")
    tree.link("jobs/a/notes.txt", "kits/bern/jobs/notes.txt")
    (fault,) = tree.faults()
    assert "this link leads into a kit" in fault


@pytest.mark.parametrize("target", [".", "jobs"])
def test_a_link_to_above_the_job_is_a_circle(tree, target):
    tree.link("jobs/a/up", target)
    (fault,) = tree.faults()
    assert "up: this link leads nowhere, or in a circle" in fault


def test_one_run_lists_the_faults_of_the_settings_of_the_linked_code_and_of_the_files(tree):
    tree.add("jobs/a/job.yaml", JOB + "sead: 1\n")
    tree.add("shared/code/train.py", "import helper\n")
    tree.add("shared/code/helper.py", "\nfrom nvflare.fuel.f3 import cellnet\n")
    tree.link("jobs/a/old", "nowhere")
    found = "\n".join(tree.faults())
    assert "no key 'sead'" in found
    assert "custom/helper.py:2: nvflare.fuel" in found
    assert "old: this link leads nowhere" in found


def test_an_nvflare_job_may_share_its_whole_app(tree):
    tree.job = shutil.copytree(Path(__file__).parents[2] / "integrations/nvflare/jobs/launcher-2.4", tree.path / "b")
    alone = tree.shipment().bundle.digest
    (tree.job / "app").rename(tree.path / "shared/app")
    tree.link("b/app", "shared/app")
    assert tree.shipment().bundle.digest == alone

"""The files of `ctx.output`, from a job's folder to an admin's, with the real sender and no sockets."""

import asyncio
import os
import shutil
from types import SimpleNamespace

import pytest

import ccwf
from ccwf.admin import site_files as fetching
from ccwf.admin.destination import open_destination
from ccwf.codec import encode
from ccwf.errors import outline
from ccwf.gate.control_gate import ControlGate
from ccwf.gate.request_gate import RequestGate
from ccwf.gate.rules import why_files_stay
from ccwf.protocol.policy import ALLOW_ALL, SiteRules
from ccwf.protocol.requests import PIECE, ReadFile
from ccwf.storage import file_download, site_files, untrusted_folder
from ccwf.storage.expired_files import remove_expired
from ccwf.storage.file_download import FileSender
from ccwf.storage.model_download import ModelReader, ModelSender
from ccwf.storage.site_files import FileList, SiteFile, list_files, remove_work
from ccwf.trust.certificates import Authority, Signer
from tests.end_to_end.harness import files_in

SECRET = b"the site's key"


class Site:
    """A site's folder of a job, and an admin's connection that leads straight to its sender."""

    def __init__(self, root):
        authority = Authority("project", days=1)
        self.identity = authority.issue("admin", "lead", org="one", role="lead")
        self._sealer = ModelSender(authority.issue("site", "north", org="one"), "north")
        self.restart()
        self.directory = root / "job"
        self.download_folder = root / "download"
        self.fetched = self.download_folder / "files" / "north"
        self.output = ccwf.Context(workdir=self.directory / "work").output
        self.folder = self.output("any").parent
        self.kit = root / "kit"
        self.kit.mkdir()
        (self.kit / "keys.json").write_bytes(SECRET)
        self.before = lambda request: None
        self.seen_by_server = []

    def restart(self):
        self._sender = FileSender(self._sealer)

    def run(self, work):
        return asyncio.run(work)

    async def request(self, request):
        self.before(request)
        piece, _ = await self._sender.read(self.directory, request, Signer("admin", "lead", "one", "lead"))
        self.seen_by_server.append((request, piece))
        return piece

    def download(self):
        self.seen_by_server.clear()
        order = SimpleNamespace(job="job", sites=("north",), simulated=False)
        job = SimpleNamespace(order=order, has_models=True, needs_sites=False)
        with open_destination(self.download_folder, "job") as destination:
            [brought] = fetching.bring_files(self, job, destination)
        return brought

    def numbers_asked_for(self):
        return {request.number for request, _ in self.seen_by_server}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching.jobs, "find", lambda connection, job: None)  # the server is always there
    return Site(tmp_path)


ESCAPING = ["", "/etc/passwd", "../models/x", "a/../../b", "a//b", "a/", ".git/config", "a\\b"]


@pytest.mark.parametrize("name", [*ESCAPING, "a\0", "\x1b[2J", "\udcff", "a" * 256, "é" * 128, "a/" * 16 + "a"])
def test_an_unfit_name_is_refused_and_does_not_leave_the_site_in_the_error(tmp_path, name):
    with pytest.raises(ccwf.Error, match="output cannot take '") as raised:
        ccwf.Context(workdir=tmp_path).output(name)
    assert outline(raised.value).startswith("output cannot take the file: ")
    assert not any(tmp_path.iterdir())


def test_output_takes_only_names_and_only_at_a_site(tmp_path):
    with pytest.raises(ccwf.Error, match="not a value of the type int"):
        ccwf.Context(workdir=tmp_path).output(3)
    with pytest.raises(ccwf.Error, match="only sites hand over files"):
        ccwf.Context(site="server", workdir=tmp_path).output("plot.png")


@pytest.mark.parametrize(
    ("rules", "secure", "reason"),
    [
        (SiteRules(), False, "outputs: false"),
        (SiteRules(outputs=True, min_examples=1), False, "min_examples: 1"),
        (SiteRules(outputs=True, download=()), False, "(download)"),
        (SiteRules(outputs=True), True, "a secure job"),
    ],
)
def test_files_stay_unless_every_rule_allows_them(rules, secure, reason):
    assert reason in why_files_stay(rules, secure=secure)
    assert why_files_stay(SiteRules(outputs=True), secure=False) is None


def test_the_gate_refuses_every_piece_of_a_secure_jobs_files(site):
    request = ReadFile("north", "0" * 36, ModelReader(site.identity, "0" * 36, "north").card, 1, PIECE)
    control = ControlGate("north", None, knows=lambda job: True)
    submitter = Signer("admin", "lead", "one", "lead")
    root = site.identity.trusted_root
    gate = RequestGate("north", root, control, lambda: ALLOW_ALL, lambda job: submitter, lambda job: True, None, None)
    with pytest.raises(ccwf.NotAuthorized, match="north refused: a secure job hands over no files"):
        asyncio.run(gate.answer(request, None))


def test_files_arrive_whole_and_the_server_sees_no_name_or_content(site):
    written = {"empty-one": b"", "plots/zürich 1.png": b"of patient 4711", "two-pieces": os.urandom(PIECE + 1)}
    written |= {"one-piece": os.urandom(PIECE), "d/" * 15 + "deepest": b"x"}
    for name, contents in written.items():
        site.output(name).write_bytes(contents)
    assert site.download().note() is None
    assert files_in(site.fetched) == written
    seen = encode(site.seen_by_server)
    assert not [word for word in (*map(str.encode, written), b"patient 4711") if word in seen]


def test_many_small_files_arrive_in_whatever_order_the_site_answers(site):
    written = {f"{number}": b"%d" % number for number in range(40)}
    for name, contents in written.items():
        site.output(name).write_bytes(contents)
    answer = site.request

    async def later_ones_first(request):
        for _ in range(10 * (40 - request.number)):
            await asyncio.sleep(0)
        return await answer(request)

    site.request = later_ones_first
    assert (site.download().note(), files_in(site.fetched)) == (None, written)
    assert [request.number for request, _ in site.seen_by_server] != list(range(41))


def test_only_plain_files_with_one_name_are_handed_over(site):
    site.output("good").write_text("good")
    site.output("link").symlink_to(site.kit / "keys.json")
    site.output("folder-link").symlink_to(site.kit)
    site.output("hard").hardlink_to(site.kit / "keys.json")
    os.mkfifo(site.output("fifo"))
    with site.output("sparse").open("wb") as file:
        file.truncate(site_files.MAX_FILE + 1)
    for name in (".git/config", "\x1b[2J", "\udcff", "d/" * 16 + "deep"):
        (site.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (site.folder / name).touch()
    brought = site.download()
    assert files_in(site.fetched) == {"good": b"good"}
    reasons = dict(brought.left_out)
    assert (reasons["link"], reasons["folder-link"]) == ("it is a symbolic link",) * 2
    assert (reasons["hard"], reasons["fifo"]) == ("it is a hard link", "it is not a plain file")
    assert (reasons["sparse"], len(reasons)) == ("it is larger than 4 GiB", 9)
    assert brought.has_failed and brought.note().isprintable() and "and 4 more" in brought.note()


@pytest.mark.parametrize("part", ["work", "work/ccwf-files"])
def test_a_link_in_place_of_the_folder_is_followed_neither_to_list_nor_to_remove(site, part):
    (site.kit / "ccwf-files").mkdir()
    (site.kit / "ccwf-files" / "keys.json").write_bytes(SECRET)
    shutil.rmtree(site.directory / part)
    (site.directory / part).symlink_to(site.kit)
    assert "cannot be read" in site.download().note()
    remove_work(site.directory)
    assert (files_in(site.fetched), len(files_in(site.kit))) == ({}, 2)


def _link_the_folder(path, kit):
    shutil.rmtree(path.parent)
    path.parent.symlink_to(kit)


SWAPS = {
    "link": lambda path, kit: path.symlink_to(kit / "keys.json"),
    "hard link": lambda path, kit: path.hardlink_to(kit / "keys.json"),
    "fifo": lambda path, kit: os.mkfifo(path),
    "folder": _link_the_folder,
    "nothing": lambda path, kit: None,
}


@pytest.mark.parametrize("swap", SWAPS)
def test_what_takes_a_listed_files_place_is_not_read_and_the_next_file_still_comes(site, swap):
    (path := site.output("a/keys.json")).write_text("harmless")
    site.output("b").write_text("b")

    def before(request):
        if request.number == 1:
            path.unlink()
            SWAPS[swap](path, site.kit)

    site.before = before
    assert [name for name, _ in site.download().left_out] == ["a/keys.json"]
    assert files_in(site.fetched) == {"b": b"b"}


def test_a_file_that_changes_under_way_is_left_out_but_one_that_grows_comes_as_it_was(site):
    contents = os.urandom(PIECE + 5)
    paths = [site.output(name) for name in ("changes", "grows", "shrinks")]
    for path in paths:
        path.write_bytes(contents)
    later = [contents[:-1] + bytes([contents[-1] ^ 1]), contents + b"more", contents[:-1]]
    site.before = lambda request: request.offset and paths[request.number - 1].write_bytes(later[request.number - 1])
    changed = "it has changed while it was being read"
    assert site.download().left_out == [("changes", changed), ("shrinks", changed)]
    assert files_in(site.fetched) == {"grows": contents}


def test_the_limits_on_number_and_total_size_are_named(site, monkeypatch):
    for name in "abc":
        site.output(name).write_text("1234")
    monkeypatch.setattr(untrusted_folder, "MAX_ENTRIES", 3)
    monkeypatch.setattr(site_files, "MAX_TOTAL", 8)
    assert list_files(site.directory).left_out == [("c", site_files.TOO_MUCH)]
    monkeypatch.setattr(untrusted_folder, "MAX_ENTRIES", 2)
    brought = site.download()
    assert len(brought.here) == 2 and "only 2 files and folders are looked at" in brought.note()


def test_an_admin_takes_no_more_than_the_limit_from_a_site_that_ignores_it(site, monkeypatch):
    for name in "ab":
        site.output(name).write_text("1234")
    monkeypatch.setattr(fetching, "_AT_ONCE", 1)
    monkeypatch.setattr(fetching, "MAX_TOTAL", 7)
    assert "north sends more than a download may have" in site.download().note()
    assert files_in(site.fetched) == {"a": b"1234"}


def test_names_from_a_dishonest_site_stay_within_its_folder(site, tmp_path, monkeypatch):
    site.output("real").write_text("real")
    names = ["../../result.json", "../south/x", str(tmp_path / "absolute"), ".git/config", "a", "a/b", "c/d", "c"]
    listed = FileList([SiteFile(name, 4, "v") for name in names], [("\x1b[2J", "\x1b[2J")])
    monkeypatch.setattr(file_download, "list_files", lambda directory: listed)
    monkeypatch.setattr(file_download, "opened_file", lambda directory, name: site_files.opened_file(directory, "real"))
    brought = site.download()
    assert set(files_in(site.download_folder)) == {".ccwf-download.json", "files/north/a", "files/north/c/d"}
    assert len(brought.left_out) == 7 and brought.note().isprintable()
    assert not (tmp_path / "absolute").exists()


def test_another_download_fetches_only_what_is_new_and_leaves_the_users_files(site):
    for name in ("edited", "newer", "removed", "same"):
        site.output(name).write_text("old")
    site.download()
    (site.fetched / "edited").write_text("mine")
    (site.fetched / "removed").unlink()
    for name in ("edited", "newer"):
        site.output(name).write_text("later")
    assert "edited: something else is in its place here" in site.download().note()
    assert site.numbers_asked_for() == {0, 2, 3}
    assert files_in(site.fetched) == {"edited": b"mine", "newer": b"later", "removed": b"old", "same": b"old"}


def test_a_site_that_restarts_keeps_what_has_come_and_the_next_download_goes_on(site):
    for name in "abc":
        site.output(name).write_text(name)
    site.before = lambda request: request.number == 2 and site.restart()
    assert site.download().note().count("the site has restarted") == 1
    assert files_in(site.fetched) == {"a": b"a"}
    site.before = lambda request: None
    assert (site.download().note(), site.numbers_asked_for()) == (None, {0, 2, 3})


def test_keep_days_clears_the_work_folder_but_for_these_files(site):
    site.output("plots/a").write_text("a")
    (site.directory / "work" / "cache").mkdir()
    (site.directory / "work" / "cache" / "rows").touch()
    (site.directory / "work" / "link").symlink_to(site.kit)
    remove_expired(site.directory, None, completed=True)
    assert files_in(site.directory) == {"work/ccwf-files/plots/a": b"a"}
    assert list((site.directory / "work").iterdir()) == [site.folder] and files_in(site.kit)
    shutil.rmtree(site.folder / "plots")
    remove_work(site.directory)
    assert not any(site.directory.iterdir())

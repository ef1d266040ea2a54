"""What a site says of an error. Each case runs with `share_logs` too, where the secret must be heard."""

import ast
import errno
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.controllers import FedAvg, Swarm
from ccwf.errors import SiteError, outline, shareable
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.scripts.process_host import _traceback_outline
from ccwf.job.load import load_job
from ccwf.server.job_streams import ServerJobStreams
from ccwf.tensors.model_files import read_model
from tests.support.federation import add_rank, run_job

SECRET = "Ada Example 4711"
PLACE = r"\(execution/test_disclosure\.py:\d+\)"
POINTER = r"\. The full text stays at the site, in jobs/J/log\.jsonl of its kit or state folder\.$"


@pytest.fixture
def run(monkeypatch):
    """Runs a job both ways, checks who hears the secret, and returns the outcome under the default."""
    heard, receive = [], ServerJobStreams.receive
    monkeypatch.setattr(
        ServerJobStreams, "receive", lambda hub, *message: heard.append(message) or receive(hub, *message)
    )

    def run(controller, **job):
        outcome = run_job(controller, disclosure=Disclosure(job="J", deployed=True), **job)
        assert SECRET not in f"{heard} {outcome}"
        shared = run_job(controller, disclosure=Disclosure(share_logs=True), **job)
        assert SECRET in f"{heard} {shared}"
        return outcome

    return run


def at_b(misdeed):
    return lambda weights, ctx: (ctx.site == "b" and misdeed(weights, ctx)) or add_rank(weights, ctx)


def throw(error, cause=None):
    raise error from cause


class OwnError(ccwf.Error):
    def __init__(self, patient):
        super().__init__(f"no row for {patient}")


def adds_to_an_error_of_the_engine(weights, ctx):
    try:
        ctx.log("x" * 1000, 1)
    except ccwf.Error as error:
        error.args = (f"{SECRET}: {error}",)
        raise


class OddCount(float):
    def __format__(self, spec):
        return SECRET


MISDEEDS = {
    "ValueError": lambda weights, ctx: float(SECRET),
    "KeyError": lambda weights, ctx: {}[SECRET],
    "LookupError": lambda weights, ctx: throw(type(SECRET, (LookupError,), {})()),
    "Error": lambda weights, ctx: throw(ccwf.Error(SECRET)),
    "ConfigError": lambda weights, ctx: throw(ccwf.ConfigError(SECRET)),
    "OwnError": lambda weights, ctx: throw(OwnError(SECRET)),
    "RuntimeError": lambda weights, ctx: throw(RuntimeError(SECRET), ValueError(SECRET)),
    "OSError": lambda weights, ctx: throw(ExceptionGroup(SECRET, [OSError(SECRET), ValueError(SECRET)])),
    "SystemExit: the code called sys.exit": lambda weights, ctx: sys.exit(SECRET),
    "SyntaxError": lambda weights, ctx: throw(SyntaxError(SECRET, (f"/data/{SECRET}.xml", 1, 1, SECRET))),
    "a metric's name must be text of at most 200 characters": adds_to_an_error_of_the_engine,
}


@pytest.mark.parametrize("said", MISDEEDS)
def test_an_error_of_the_jobs_code_leaves_as_its_type_and_place(run, said):
    error = run(Swarm(), train=at_b(MISDEEDS[said])).error
    assert error["site"] == "b"
    assert re.match(f"{said} {PLACE}{POINTER}", error["message"])


def test_the_whole_text_is_in_the_sites_log(caplog):
    run_job(Swarm(), train=at_b(MISDEEDS["Error"]), disclosure=Disclosure())
    assert SECRET in caplog.text


@pytest.mark.parametrize(
    ("misdeed", "said"),
    [
        (lambda weights, ctx: ctx.state.update({SECRET: object()}), "a value in ctx.state is a object, but only plain"),
        (lambda weights, ctx: ctx.state.update({SECRET: np.array(["x"])}), "a value in ctx.state has dtype"),
        (lambda weights, ctx: ccwf.Result(weights=weights, metrics={(SECRET,): 1}), "a metric's name must be text"),
        (lambda weights, ctx: throw(SiteError("b", SECRET)), "SiteError"),
    ],
)
def test_the_engines_own_errors_leave_without_the_values_that_they_quote(run, misdeed, said):
    assert said in run(Swarm(), train=at_b(misdeed)).error["message"]


def test_an_error_that_quotes_nothing_leaves_whole():
    outcome = run_job(Swarm(), train=at_b(lambda weights, ctx: 5), disclosure=Disclosure())
    assert outcome.error["message"] == "train must return a ccwf.Result, not int"


@pytest.mark.parametrize("controller", [Swarm(min_clients=2), FedAvg(min_clients=2)], ids=["swarm", "fedavg"])
def test_a_refused_update_gives_the_rule_and_not_the_value(run, controller):
    outcome = run(controller, train=at_b(lambda weights, ctx: ccwf.Result(weights=weights, examples=OddCount(-1))))
    assert "examples must be a whole number of 0 or more. The full text" in outcome.rounds[0]["absent"]["b"]


class Configures(ccwf.ClientSideController):
    def configure(self):
        raise ccwf.Error(SECRET)


class Runs(ccwf.ClientSideController):
    async def run(self):
        raise ccwf.Error(SECRET)


class Answers(ccwf.ClientSideController):
    async def answer(self, task, content):
        raise ccwf.Error(SECRET)


class PassesAnErrorOn(ccwf.ClientSideController):
    async def run(self):
        if self.site == "b":
            try:
                await self.train(await self.starting_model(), 0)
            except ccwf.Error as error:
                self.warn(str(error))


class WaitsOnATopic(ccwf.ClientSideController):
    async def run(self):
        await self.receive(("patient", SECRET), "a")


@pytest.mark.parametrize("half", [Configures, Runs, Answers, PassesAnErrorOn, WaitsOnATopic])
def test_what_a_workflows_own_code_raises_or_waits_for_stays_at_the_site(run, half):
    class Own(ccwf.ServerSideController):
        client = half

        async def sub_flow(self, grid):
            if half is Answers:
                await grid.send_and_receive([ccwf.Message("b", "ask")], check=True)

    run(Own(), train=at_b(MISDEEDS["ValueError"]))


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (f"raise ccwf.Error({SECRET!r})", "job.yaml:1: Error (flow.py:2)"),
        (f"raise ccwf.ConfigError({SECRET!r})", "job.yaml:1: ConfigError (flow.py:2)"),
        (f"class Flow(ccwf.ServerSideController):\n def check(self): yield 'x', {SECRET!r}", "this fails its check"),
    ],
)
def test_what_the_jobs_code_says_while_the_job_is_loaded_stays_at_the_site(tmp_path, code, said):
    (tmp_path / "job.yaml").write_text("workflows: [{use: 'flow:Flow'}]")
    (tmp_path / "flow.py").write_text(f"import ccwf\n{code}")
    with pytest.raises(ccwf.ConfigError, match=SECRET) as caught:
        load_job(tmp_path)
    assert outline(caught.value).endswith(said)


def test_an_error_of_the_engine_leaves_without_the_librarys_text_that_it_quotes(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array([None]))
    with pytest.raises(ccwf.Error, match="allow_pickle") as caught:
        read_model(tmp_path / "a.npz")
    assert outline(caught.value) == f"cannot read the model file {tmp_path}/a.npz: ValueError"


def test_a_path_under_the_sites_data_does_not_leave(tmp_path):
    with pytest.raises(ccwf.Error, match=SECRET) as caught:
        read_model(tmp_path / f"{SECRET}.npz")
    said = Disclosure(data=str(tmp_path)).put_in_words(caught.value)
    assert said.startswith("the model file {data}/... does not exist. The full text stays")


def test_a_file_of_the_site_is_named_without_the_path_to_its_kit(tmp_path):
    with pytest.raises(ccwf.Error) as caught:
        read_model(tmp_path / "jobs/J/a.npz")
    said = Disclosure(state=str(tmp_path)).put_in_words(caught.value)
    assert said.startswith("the model file jobs/J/a.npz does not exist.")


def test_a_simulated_site_points_to_its_log_in_the_workspace():
    assert Disclosure().put_in_words(ValueError(SECRET)).endswith("in its log.jsonl in the workspace.")


def test_a_write_to_a_read_only_place_is_explained_without_its_path():
    said = Disclosure().put_in_words(OSError(errno.EROFS, "Read-only file system", SECRET))
    assert "belong in ctx.workdir" in said
    assert SECRET not in said


def test_a_deployed_site_says_that_a_missing_file_or_module_may_have_been_left_out(tmp_path):
    site = Disclosure(deployed=True)
    of_a_command = shareable(ccwf.Error(), "the command exited with code 1: ModuleNotFoundError (train.py:1)")
    for error in (FileNotFoundError(2, "", ".env"), ModuleNotFoundError("No module named 'local'"), of_a_command):
        assert "it was left out of the bundle" in site.put_in_words(error, tmp_path)
    assert "left out" not in site.put_in_words(FileNotFoundError(2, "", "/srv/data/rows.csv"), tmp_path)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (f"import json\njson.loads({SECRET!r})", ": JSONDecodeError (train.py:2)"),
        (f"raise ValueError('rows:\\nAdaError: {SECRET}')", ": ValueError (train.py:1)"),
        ("try: {}[1]\nexcept KeyError: import absent", ": ModuleNotFoundError (train.py:2)"),
        ("raise SystemExit('AdaError')", ""),
    ],
)
def test_a_command_that_fails_before_it_connects_leaves_as_its_exceptions_type_and_place(tmp_path, code, said):
    (script := tmp_path / "train.py").write_text(code)
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False).stderr
    assert _traceback_outline(output, tmp_path) == said


AT_SITES = [
    "controllers",
    "executors",
    *(f"ccwf/{name}" for name in ("client", "tables", "tensors", "wire", "workflow", "protocol", "storage")),
    *(f"ccwf/{name}" for name in ("execution", "runtime", "supervision")),
]
# What a message may quote: names of tensors, metrics, columns and tasks, and what the job's configuration says.
QUOTABLE = r"name|metric|\.best|wanted|task|METADATA_KEY|self\.(_argv|directory|script)"
QUOTABLE_IN = {
    "dp_sgd.py": "pattern|parameters",
    "fedopt.py": "use",
    "first_model.py": "pattern",
    "layout.py": "sizes|theirs|tied_to",
    "local_split.py": "pattern|first|second|side",
    "options.py": r"self\.(scope|epochs|steps)",
    "placeholders.py": "line",
    "record_checks.py": "missing|usual",
    "source_scan.py": "module|parts",
    "starting_values.py": "tied_to",
    "strategies.py": "module|use",
    "update.py": "source|others",
}


def quotations(node):
    """What is put into an error or a warning with `!r`, unless `shareable` gives a text without it."""
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if called == "shareable" and len(node.args) == 2:
        yield from quotations(node.args[1])
    elif re.search(r"(Error|warn|_emit_warning|fault|RefusedUpdate)$", called):
        parts = (part for part in ast.walk(node) if isinstance(part, ast.FormattedValue))
        yield from (part.value for part in parts if part.conversion == ord("r"))
    else:
        for child in ast.iter_child_nodes(node):
            yield from quotations(child)


def test_the_engines_messages_quote_names_and_settings_only():
    """If this fails over a value, raise `shareable(error, text without it)`. If over a name, allow it above."""
    root = Path(__file__).parents[2]
    found = [
        f"{path.relative_to(root)}:{quoted.lineno}: {ast.unparse(quoted)}"
        for directory in AT_SITES
        for path in (root / directory).rglob("*.py")
        for quoted in quotations(ast.parse(path.read_text()))
        if not re.search(f"{QUOTABLE}|{QUOTABLE_IN.get(path.name, QUOTABLE)}", ast.unparse(quoted))
    ]
    assert found == []
    assert list(quotations(ast.parse("raise Error(f'not a number: {cell!r}')")))


def reworded_causes(tree):
    """Where a message quotes a caught exception other than whole, or by its `strerror`."""
    for handler in (node for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler) and node.name):
        for part in (node for node in ast.walk(handler) if isinstance(node, ast.FormattedValue)):
            quoted = ast.unparse(part.value)
            is_plain = quoted in (handler.name, f"{handler.name}.strerror") and part.conversion == -1
            if re.search(rf"\b{handler.name}\b", quoted) and (part.format_spec or not is_plain):
                yield quoted


def test_the_engines_messages_quote_a_caught_exception_only_whole():
    """An `Error` finds its cause's text in its own, and leaves without it. It cannot find a part of that text."""
    root = Path(__file__).parents[2]
    about_the_jobs_own_files = {"source_scan.py", "script_base.py", "placeholders.py", "strategies.py"}
    paths = [path for directory in AT_SITES for path in (root / directory).rglob("*.py")]
    found = {path.name for path in paths if any(reworded_causes(ast.parse(path.read_text())))}
    assert found <= about_the_jobs_own_files
    assert any(reworded_causes(ast.parse("try: ...\nexcept OSError as error: raise Error(f'{str(error)[:9]}')")))

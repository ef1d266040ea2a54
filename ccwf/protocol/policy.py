"""A site's policy: its rules, and the checks of what may run there. Those of what may leave are in gate/rules.py.

The rules win over the server and the job. Each check is a pure function that raises an error naming the rule.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, structs

from ..errors import NotAuthorized, listing
from ..trust.certificates import Signer
from ..workflow.privacy import Delta, Epsilon, PrivacyCost, cost_in_words, fits, total_cost, total_rho
from .order import Order
from .plan import Plan

SECURE_KEY = "job.secure"  # as an override names it
SKIP_SUFFIX = ".skip"  # of the override that takes `alone` out of a job, or puts it back
_NUMBER_OR_BOOLEAN = re.compile(r"(!!(int|float|bool) )?([-+]?[0-9._]+(e[-+]?[0-9]+)?|true|false|yes|no|on|off)", re.I)


CodeRule: TypeAlias = Literal["ask", "any", "builtin"] | tuple[str, ...]


class SecureRule(Struct, frozen=True):
    """The rule `secure` of a site's policy: only secure jobs may run, and only with enough other sites."""

    colluders: Annotated[int, Meta(ge=1, le=10**5)] = 1
    """How many sites may join forces with the server, and still see only a sum of at least two sites' inputs."""
    sites: tuple[str, ...] | None = None
    """The only contributors that a job may have, if given. Two jobs that differ by one site would give that away."""

    @property
    def min_contributors(self) -> int:
        return self.colluders + 2


class PrivacyRule(Struct, frozen=True):
    """The rule `privacy` of a site's policy: only private jobs may run, and all of them share one budget."""

    epsilon: Epsilon
    delta: Delta
    patient: Annotated[str, Meta(max_length=1000)]
    """The column of the site's tables that tells whose each row is. It is empty if no patient has two rows."""

    @property
    def budget(self) -> PrivacyCost:
        return PrivacyCost(self.epsilon, self.delta)

    @property
    def rho(self) -> float:
        return self.budget.rho


class SiteRules(Struct, frozen=True):
    """The `policy:` section of a site's settings.yaml. The defaults are those of a site that has none.

    The daemon checks what it can without the job's code, which it never loads. The job process checks the rest,
    against the rules as they were when the daemon accepted the job.

    | rule               | enforced by            | when, and where                                                |
    |--------------------|------------------------|----------------------------------------------------------------|
    | submitters         | `check_order`          | the daemon accepts a job (site/authorization.py)               |
    | code               | `check_order`          | the same                                                       |
    |                    | `rule_on`              | the same, or is to load one (site/approval/ruling.py)          |
    |                    | `check_approved_code`  | the job process has loaded the job (process/main.py)           |
    | unsealed           | `check_plans`          | the job process starts its work (runtime/site_role.py)         |
    |                    | `must_seal`            | it enters a view (runtime/role.py)                             |
    | server_aggregation | `check_plans`          | as above                                                       |
    |                    | `check_sent_to_server` | it sends arrays to the server (gate/peer_gate.py)              |
    |                    | `check_from_server`    | the server has a model to save (site/unwritten_models.py)      |
    | download           | `check_download`       | an admin asks the daemon for a model (gate/request_gate.py)    |
    | outputs            | `check_files_request`  | an admin asks the daemon for files (gate/request_gate.py)      |
    | share_logs         | `check_log_request`    | an admin asks the daemon for a log (gate/request_gate.py)      |
    |                    | `Disclosure`           | an error is put in words to leave (execution/disclosure.py)    |
    |                    | `rules_for`            | a secure or private job starts (site/admission.py)             |
    | share_packages     | `may_list_packages`    | an admin asks the daemon for `sys_info -d` (site/daemon.py)    |
    | min_examples       | `too_few_examples`     | the job's code returns or logs something (gate/task_gate.py)   |
    | min_cell           | `StudyClient`          | a study offers a level or shows a count (controllers/studies/) |
    | secure             | `check_order`          | the daemon accepts a job, by the order's word                  |
    |                    | `check_plans`          | the job process starts its work, by the job itself             |
    | privacy            | `check_order`          | the daemon accepts a job: it must be private                   |
    |                    | `BudgetKeeper`         | the same: it must fit what is left (site/budget/)              |
    |                    | `check_plans`          | the job process starts its work: it must fit the whole budget  |
    |                    | `check_earlier_job`    | the daemon is asked for a job's results (gate/request_gate.py) |

    Without `share_logs`, other texts are also cut down where they are made: the names of topics
    (runtime/view_session.py) and of columns (execution/answer_checks.py), and why a job process cannot start
    (process/launch.py).
    """

    submitters: Literal["any"] | tuple[str, ...] = "any"
    """The admins whose jobs may run here."""
    code: CodeRule = "ask"
    """Which jobs may run: the approved ones, all, those without code, or those with these hashes in lower case."""
    unsealed: bool = False
    """Whether a workflow may turn `private_p2p` off."""
    server_aggregation: bool = False
    """Whether arrays and models may go to the server."""
    download: Literal["any"] | tuple[str, ...] = ("submitter",)
    """The admins who may fetch models from here. "submitter" stands for the job's own."""
    share_logs: bool = False
    """Whether logs and the full texts of errors, which may quote data, may leave the site."""
    min_examples: Annotated[int, Meta(ge=0, le=2**53)] = 0
    """The fewest examples from which an update, a metric or a count may leave the site. 0 turns the rule off."""
    share_packages: bool = False
    """Whether an admin may list the site's Python packages, which shows an attacker the outdated ones."""
    outputs: bool = False
    """Whether those who may fetch models may also fetch the files that a job has written with `ctx.output`."""
    secure: SecureRule | None = None
    """Given if only secure jobs may run."""
    min_cell: Annotated[int, Meta(ge=0, le=10**9)] = 5
    """The smallest count, other than 0, that a study may show."""
    privacy: PrivacyRule | None = None
    """Given if only private jobs may run."""

    @property
    def colluders(self) -> int:
        """This site's floor: a sum of a secure job needs `colluders + 2` contributors."""
        return (self.secure or SecureRule()).colluders


ALLOW_ALL = SiteRules(
    code="any",
    unsealed=True,
    server_aggregation=True,
    download="any",
    share_logs=True,
    share_packages=True,
    outputs=True,
)
"""The rules of simulated sites and of the server's own job process."""


def check_order(rules: SiteRules, order: Order, admins: Iterable[Signer]) -> None:
    """Enforce `submitters`, `secure`, `privacy` and a list under `code`. `admins` are the submitter and the signer."""
    for admin in admins:
        if rules.submitters != "any" and admin.name not in rules.submitters:
            raise NotAuthorized(f"{admin.name} is not listed in its policy (submitters)")
    if rules.secure is not None:
        # The order names the job's sites. Which of them contribute shows only when the job is loaded.
        pinned = rules.secure.sites
        _check_secure(rules.secure, order.secure, [site for site in order.sites if pinned is None or site in pinned])
    if rules.privacy is not None:
        _check_private(rules.privacy, order.privacy)
    if not isinstance(rules.code, tuple):
        return
    if order.bundle not in rules.code:
        raise NotAuthorized(f"the bundle {order.bundle} is not listed in its policy (code)")
    if SECURE_KEY in order.overrides and not order.secure:
        raise NotAuthorized(f"its policy (code) lets no override turn {SECURE_KEY} off in the code that it lists")
    for key, text in order.overrides.items():
        if not is_number_or_boolean(text):
            raise _forbidden_override(key)
        if key.endswith(SKIP_SUFFIX) and text.lower().removeprefix("!!bool ") != "true":
            raise NotAuthorized(f"its policy (code) lets no override turn {key!r} off in the code that it lists")


def _check_secure(rule: SecureRule, is_secure: bool, contributors: Sequence[str]) -> None:
    if not is_secure:
        raise NotAuthorized("the job does not say secure: true, which its policy (secure) requires")
    if rule.sites is not None and set(contributors) != set(rule.sites):
        raise NotAuthorized(f"its policy (secure) requires that exactly these sites contribute: {listing(rule.sites)}")
    if len(contributors) < rule.min_contributors:
        raise NotAuthorized(
            f"its policy (secure, with colluders: {rule.colluders}) requires at least {rule.min_contributors} "
            f"contributors, and the job has {len(contributors)}"
        )


def _check_private(rule: PrivacyRule, costs: Sequence[PrivacyCost]) -> None:
    if not costs:
        raise NotAuthorized(
            "the job is not differentially private, which its policy (privacy) requires: "
            "its updates, counts and metrics would leave without noise"
        )
    if rule.patient and any(cost.unit == "row" for cost in costs):
        raise NotAuthorized(
            "the job has `unit: row`, and its policy (privacy) protects patients, who may have several rows there"
        )


def _check_cost(rule: PrivacyRule, costs: Sequence[PrivacyCost]) -> None:
    """A simulated site keeps no account, so this is all that holds its one job to the budget."""
    _check_private(rule, costs)
    if not fits(total_rho(costs), rule.rho):
        raise NotAuthorized(
            f"the job costs {cost_in_words(total_cost(costs))}, "
            f"and its policy (privacy) gives all jobs together {cost_in_words(rule.budget)}"
        )


def is_number_or_boolean(text: str) -> bool:
    """Whether an override looks like one. What it is read as depends on what it replaces."""
    return _NUMBER_OR_BOOLEAN.fullmatch(text.strip()) is not None


def beyond_numbers(overrides: Mapping[str, object], replaced: Iterable[str]) -> list[str]:
    """The keys of the overrides that do more than put a number or a boolean in the place of one.

    `overrides` holds the values as parsed, and `replaced` the keys whose value in the files was more than a number.
    """
    not_numbers = [key for key, value in overrides.items() if not isinstance(value, int | float)]
    return list(dict.fromkeys([*not_numbers, *replaced]))


def check_approved_code(
    rules: SiteRules,
    *,
    ordered_name: str,
    name: str,
    overrides: Mapping[str, object],
    replaced: Iterable[str],
    approved: Container[str] = (),
) -> None:
    """Enforce the part of `code` that needs the job's files: the order must not make another job of approved code.

    `name` is the one that the job's files give, and `ordered_name` the one by which the site has chosen its data.
    `approved` has the keys of the overrides whose very values the owner has approved.
    """
    if not isinstance(rules.code, tuple):
        return
    if name != ordered_name:
        raise NotAuthorized(
            f"the code that its policy (code) approves is the job {name!r}, and this one is {ordered_name!r}"
        )
    if forbidden := [key for key in beyond_numbers(overrides, replaced) if key not in approved]:
        raise _forbidden_override(forbidden[0])


def check_plans(rules: SiteRules, site: str, plans: Sequence[Plan]) -> None:
    """Enforce `privacy`, `secure`, `unsealed` and `server_aggregation` on `site`'s workflows, before any has begun."""
    if rules.privacy is not None:
        _check_cost(rules.privacy, [plan.privacy for plan in plans if plan.privacy])
    for plan in plans:
        if site not in plan.members:
            continue
        if rules.secure is not None:
            _check_secure(rules.secure, plan.secure, plan.contributors)
        if not plan.private and not rules.unsealed:
            raise NotAuthorized(
                f"{plan.name} has private_p2p: false, which its policy (unsealed: false) does not allow"
            )
        if plan.on_server and not rules.server_aggregation:
            raise NotAuthorized(
                f"{plan.name} shows the model to the server, "
                "which its policy (server_aggregation: false) does not allow"
            )


def rules_for(rules: SiteRules, *, secure: bool, private: bool) -> SiteRules:
    """The rules that hold for one job. A secure or private job's logs and errors stay, whatever `share_logs` says."""
    return structs.replace(rules, share_logs=False) if secure or private else rules


def must_seal(rules: SiteRules, plan: Plan) -> bool:
    """Enforce `unsealed` in every view, for a site also serves checkpoints in workflows that it takes no part in."""
    return plan.private or not rules.unsealed


def check_from_server(rules: SiteRules) -> None:
    """Enforce `server_aggregation` on a checkpoint that the server itself holds and asks this site to save."""
    if not rules.server_aggregation:
        raise NotAuthorized("the site's policy (server_aggregation: false) takes no model from it.")


def _forbidden_override(key: str) -> NotAuthorized:
    return NotAuthorized(f"its policy (code) lets overrides change only numbers and booleans, and {key} is none")

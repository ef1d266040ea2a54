"""The rules of a site's policy about what may leave it. Each is a pure function, and its words name the rule.

`share_logs` also decides how much of an error's text leaves. That is settled where the exception is, which may be the
executor's process: see execution/disclosure.py. The rules about what may *run* are in protocol/policy.py.
"""

from collections.abc import Callable, Iterable

from ..errors import Error, NotAuthorized
from ..protocol.policy import SiteRules
from ..trust.certificates import Signer
from ..workflow.records import Score

KEPT_BACK = "its policy keeps it back, and its log says why"
"""What a secure job says in place of the reason from `too_few_examples`, which gives a bound on the site's count."""


def check_sent_to_server(rules: SiteRules) -> None:
    """Enforce `server_aggregation` on a message for the server that holds arrays, whatever its workflow declares."""
    if not rules.server_aggregation:
        raise Error("this site's policy (server_aggregation: false) lets no array or model go to the server")


def refuse_histograms(scores: Iterable[Score]) -> None:
    """No policy lets the server have an AUC's histograms. The sender of a score takes them out, and this makes sure."""
    if any(part.histogram for score in scores for part in score.pooled.values()):
        raise Error("the histograms of an AUC never go to the server")


def check_download(rules: SiteRules, admin: Signer, submitter: Signer) -> None:
    """Enforce `download` on an admin's request for a model of `submitter`'s job."""
    listed = rules.download == "any" or admin.name in rules.download
    if not listed and not ("submitter" in rules.download and admin.name == submitter.name):
        raise NotAuthorized(f"{admin.name} is not listed in its policy (download)")


def check_log_request(rules: SiteRules, site: str, is_secure: Callable[[], bool]) -> None:
    """Enforce `share_logs` on an admin's request for a job's log. That of a secure job has the site's own figures."""
    if not rules.share_logs:
        raise NotAuthorized(f"{site} refused: by its policy (share_logs), logs stay at the site.")
    if is_secure():
        raise NotAuthorized(f"{site} refused: the logs of a secure job stay at the site.")


def check_earlier_job(rules: SiteRules) -> None:
    """Enforce `privacy` on a request for a model, a file or the log of a job that was not private.

    Such a job has run before the site had the rule. No budget has paid for what it holds.
    """
    if rules.privacy is not None:
        raise NotAuthorized("the job was not private, so its policy (privacy) lets nothing of it leave")


def why_files_stay(rules: SiteRules, *, secure: bool, private: bool = False) -> str | None:
    """Why the files that a job writes with `ctx.output` cannot leave, or None if `download` alone decides.

    A file is one site's own result, and nobody can tell from how many examples it comes.
    """
    if private:
        return "a private job hands over no files"
    if rules.privacy is not None:
        return "its policy (privacy) hands over no files, since they have no noise"
    if secure:
        return "a secure job hands over no files"
    if not rules.outputs:
        return "its policy (outputs: false) hands over no files"
    if rules.min_examples:
        return f"its policy (min_examples: {rules.min_examples}) hands over no files, since they have no count"
    return None if rules.download else "its policy (download) lists nobody"


def check_files_request(rules: SiteRules, *, secure: bool) -> None:
    """Enforce `outputs`, `min_examples` and a job's `secure` on an admin's request for the job's files."""
    if reason := why_files_stay(rules, secure=secure):
        raise NotAuthorized(reason)


def may_list_packages(rules: SiteRules) -> bool:
    """Enforce `share_packages` on an admin's request for the machine's details, the rest of which is answered."""
    return rules.share_packages


def too_few_examples(rules: SiteRules, examples: float | None) -> str | None:
    """Enforce `min_examples`: return why a result from so many examples must stay, or None if it may leave.

    `examples` is None if the job's code gave no count. The reason leaves the site, so it never holds the count.
    """
    if not rules.min_examples or (examples is not None and examples >= rules.min_examples):
        return None
    rule = f"its policy (min_examples: {rules.min_examples})"
    if examples is None:
        return f"{rule} lets nothing leave for which the job's code gives no number of examples"
    return f"{rule} lets nothing leave that comes from fewer examples"


def logged_values_stay(rules: SiteRules) -> str:
    """Return why the logged values of a task stay, which had too few examples, gave no count, or failed."""
    return f"its policy (min_examples: {rules.min_examples}) lets them leave only with a result from so many examples"

"""The settings in which runs differ, from the provenance of their results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...errors import listing
from ...job.signed import is_random_id
from ...protocol.events import Status
from ...protocol.policy import SKIP_SUFFIX
from ..recorded_result import RecordedResult

UNKNOWN = "not recorded"
_DEFAULT = "default"
_LACKING = "-"
_HASH_SHOWN = 12  # characters
_SITES_SHOWN = 6


@dataclass(frozen=True, slots=True)
class _Value:
    """One run's value of a setting."""

    text: str
    identity: object
    """What is compared. `text` may be shortened, or say more than the other runs can."""


def compare_settings(results: Sequence[RecordedResult]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ, with each run's value, and those that all runs share."""
    recorded = [_settings_of(result) for result in results]
    facts = [_facts_of(result) for result in results]
    rows = {
        key: [own.get(key) or _unset(result, key) for result, own in zip(results, recorded, strict=True)]
        for key in dict.fromkeys(key for own in recorded for key in own)
    }
    rows["workflows"] = _workflows(results)
    rows |= {key: [own[key] for own in facts] for key in facts[0]}
    overridden = {_full_key(result, key) for result in results for key in result.provenance["overrides"]}
    differing, shared = {}, {}
    for key, values in rows.items():
        known = [value for value in values if value.identity is not None]
        partly_known = len(known) < len(values)
        if any(value.identity != known[0].identity for value in known) or (partly_known and key in overridden):
            differing[key] = [value.text for value in values]
        elif not partly_known and (text := max((value.text for value in known), key=len)) != _LACKING:
            shared[key] = text
    return differing, shared


def lacks_settings(result: RecordedResult) -> bool:
    """Whether the job dates from release 0.1.0, which recorded only the overrides."""
    with suppress(IndexError):
        if "settings" in result.provenance:  # a later release may have written the result again
            return not result.provenance["settings"] and is_random_id(result.job_id)
    return "settings" not in result.provenance


def _settings_of(result: RecordedResult) -> dict[str, _Value]:
    """The params, and the workflows' arguments that are not at their defaults, under the keys that `--set` takes."""
    overrides = {_full_key(result, key): str(value) for key, value in result.provenance["overrides"].items()}
    if lacks_settings(result):
        settings = overrides
    else:
        settings = result.provenance["settings"]
        # What no setting holds, such as `job.stateless`, shows only as an override.
        holders = (*settings, *(workflow["name"] for workflow in result.workflows))
        settings = settings | {
            key: text
            for key, text in overrides.items()
            if key not in settings and not key.startswith(tuple(f"{holder}." for holder in holders))
        }
    facts = ("job.seed", "job.sites", "job.secure")
    return {
        key: _Value(text, overrides.get(key, text) if text.endswith("...") else text)  # a long one was cut short
        for key, text in settings.items()
        if key not in facts
    }


def _unset(result: RecordedResult, key: str) -> _Value:
    """The value of a setting that only other runs have."""
    if lacks_settings(result):
        return _Value(UNKNOWN, None)
    owner, _, argument = key.partition(".")
    has_owner = owner == "job" or any(workflow["name"] == owner for workflow in result.workflows)
    if has_owner and not argument.startswith("params."):
        return _Value(str(result.provenance["overrides"].get(key, _DEFAULT)), (_DEFAULT,))
    return _Value(_LACKING, (_LACKING,))


def _full_key(result: RecordedResult, key: str) -> str:
    """An override's key as the settings have it: a param may have been named without `params.`."""
    owner, dot, _ = key.partition(".")
    owners = {"job", "params", *(workflow["name"] for workflow in result.workflows)}
    owners |= {setting.partition(".")[0] for setting in result.provenance.get("settings", ())}
    if key.endswith(SKIP_SUFFIX) and f"params.{owner}" not in result.provenance.get("settings", ()):
        owners.add(owner)  # a workflow that was skipped is not in the result
    return key if dot and owner in owners else f"params.{key}"


def _workflows(results: Sequence[RecordedResult]) -> list[_Value]:
    """Each run's workflows. One that has not completed may have more, so it differs only in those that it began."""
    begun = [[w["name"] + f" ({w['use']})" * (w["use"] != w["name"]) for w in result.workflows] for result in results]
    longest = max(begun, key=len)

    def may_go_on(result: RecordedResult, own: list[str]) -> bool:
        return result.status != Status.COMPLETED and own == longest[: len(own)]

    return [
        _Value(", ".join(own) or _LACKING, longest if may_go_on(result, own) else own)
        for result, own in zip(results, begun, strict=True)
    ]


def _facts_of(result: RecordedResult) -> dict[str, _Value]:
    """All else that the provenance tells of how the job was run."""
    provenance = result.provenance
    start = provenance.get("start_from")
    start_text = f"{start['model']} of {start['job_id']}, round {start['round']}" if start else _LACKING
    texts = {
        "job": result.name,
        "seed": str(provenance["seed"]),
        "secure": "yes" if provenance.get("secure") else "no",
        "started from": start_text,
        "ccwf version": provenance["version"],
    }
    return {key: _Value(text, text) for key, text in texts.items()} | {
        "sites": _Value(listing(result.sites, _SITES_SHOWN), result.sites),
        "job folder's hash": _Value(provenance["bundle"][:_HASH_SHOWN], provenance["bundle"]),
    }

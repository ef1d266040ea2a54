"""From the chains of filters in a job's files to the filters of one app's sites, with a note on each difference.

NVFlare filters a task where it crosses the network, at both ends and by its exact name. ccwf filters at a site's gate:
the model that a task is given, and the one that it returns. A chain on weights gets such a place, or is refused.
"""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from ....config.tree import Node
from ....errors import suggest
from ....workflow.filters import Filter, TaskFilters, bypassed
from ..components import Chain, Component, Config
from ..executor import Program
from .steps import ExcludeVars, PercentilePrivacy, SVTPrivacy

_SAME_WEIGHTS = "Without the filter, the weights are NVFlare's"
# The tasks of a client-controlled workflow, after its prefix, that carry no weights.
_WITHOUT_WEIGHTS = ("config", "start", "eval", "prep_model", "req_to_submit_learn_result")


class _Place(NamedTuple):
    """Where a chain is applied on ccwf, and why NVFlare's weights differ if they do."""

    model: Literal["given", "returned"]
    task: str
    on_arrival: bool
    """Whether NVFlare applies it where the weights arrive, and so after the chains of their sender."""
    after_adding: bool = False
    note: str = ""


class _PlacedFilter(NamedTuple):
    """One filter at one place, with where the job's files name it."""

    place: _Place
    step: Filter
    component: Component
    config: Config


def read_filters(server: Config, site: Config, program: Program) -> TaskFilters:
    """The filters of the sites that run `program`, whose file is `site`."""
    tasks = _Tasks(server, {task: name for trainer in program.trainers for task, name in trainer.tasks.items()})
    differences = any(trainer.sends_differences for trainer in program.trainers if "train" in trainer.tasks)
    placed: list[_PlacedFilter] = []
    for config in (server, site):
        for chain in config.chains:
            places = {place[:4]: place for place in tasks.places(chain, config)}
            if chain.tasks and not places:
                config.findings.note(chain.node, "this chain filters nothing, since no weights pass where it stands.")
            for place in places.values():
                if place.note:
                    config.findings.note(chain.node, place.note)
                for component in chain.filters:
                    if step := _step(component, config, place.after_adding):
                        placed.append(_PlacedFilter(place, step, component, config))
    chains: dict[str, dict[str, tuple[Filter, ...]]] = {"given": {}, "returned": {}}
    for place, step, _, _ in sorted(placed, key=lambda each: (each.place.after_adding, each.place.on_arrival)):
        chains[place.model][place.task] = (*chains[place.model].get(place.task, ()), step)
    filters = TaskFilters(given=chains["given"], returned=chains["returned"], updates_are_differences=differences)
    for each in placed:
        _check_data_kinds(each, filters)
    if "submit_model" in tasks.names and not filters.cover_submitted_model:
        why = "since its answer to submit_model would not meet the same filters. NVFlare sends that answer"
        site.findings.note(site.root, f"a site's own model is its last filtered update, {why}.")
    return filters


def _check_data_kinds(placed: _PlacedFilter, filters: TaskFilters) -> None:
    """Refuse a filter whose `data_kinds` rule out the weights that leave, and note one that may be ruled out."""
    place, step, component, config = placed
    on_updates = (place.model, place.task) == ("returned", "train")
    chain = (filters.returned if place.model == "returned" else filters.given)[place.task]
    if step not in bypassed(chain, difference=on_updates and filters.updates_are_differences):
        return
    node = component.at("data_kinds")
    if place.model == "given":
        config.findings.note(node, "data_kinds rules this filter out, as in NVFlare: a task is given whole weights.")
    elif on_updates and step.is_for(difference=True):
        problem = "a site refuses its update unless the code sends ParamsType.DIFF. NVFlare would send it unfiltered"
        config.findings.note(node, f"this filter takes only differences, so {problem}.")
    elif on_updates or step not in filters.returned.get("train", ()):  # else the own model is a filtered update
        kind = "WEIGHTS" if step.for_differences else "WEIGHT_DIFF"
        problem = f"data_kinds lacks {kind}, which is what leaves the site here, and no filter is skipped"
        config.fault(node, f"{problem}. Add it, or remove the filter to get NVFlare's weights.")


class _Tasks:
    """The tasks of a job under NVFlare's names. `names` has that of each of our tasks that the site's code takes."""

    def __init__(self, server: Config, names: Mapping[str, str]) -> None:
        self.names = names
        self._server = server
        # The kind of each client-controlled workflow, by the prefix of its tasks.
        self._kinds = {
            workflow.values["task_name_prefix"]: workflow.kind.use
            for workflow in server.workflows
            if "task_name_prefix" in workflow.values
        }
        self._ours = {"validate": "evaluate", "submit_model": "submit_model"}
        self._ours |= {} if "train" in names else {"train": ""}  # a job that only evaluates may have kept its chain
        self._ours |= {name: task for task, name in names.items() if task in ("train", "evaluate", "submit_model")}
        self._between_sites = {
            f"{prefix}_{step}": (kind, step)
            for prefix, kind in self._kinds.items()
            for step in ("learn", "report_learn_result", "report_final_result", "ask_for_model", *_WITHOUT_WEIGHTS)
        }

    def places(self, chain: Chain, config: Config) -> Iterator[_Place]:
        """Yield each place of the chain. Where two are the same, the later one's note counts."""
        known = [*self._between_sites, *self._ours]
        for pattern in sorted(chain.tasks, key=lambda pattern: pattern.value in known):
            matches = [name for name in known if fnmatchcase(name, str(pattern.value))]
            if not matches:
                hint = suggest(str(pattern.value), known)
                config.fault(
                    pattern, f"the job has no task {pattern.value!r} to filter, and no filter is skipped.{hint}"
                )
            for name in matches:
                for place in self._places_of(name, chain, config, pattern):
                    if name == pattern.value:
                        yield place
                    else:
                        yield place._replace(note=_skipped(f"takes {pattern.value!r} for a name and not a pattern"))

    def _places_of(self, name: str, chain: Chain, config: Config, pattern: Node) -> Iterator[_Place]:
        at_server = config is self._server
        if name in self._ours:
            yield from self._of_our_task(self._ours[name], chain, at_server) if self._ours[name] else ()
            return
        kind, step = self._between_sites[name]
        for place in _between_sites(kind, step, chain, _directions(chain, at_server)):
            yield place._replace(note=_skipped("sends this task past the server")) if at_server else place
        if step == "report_final_result" and not chain.on_results and name == pattern.value:
            config.fault(pattern, "ccwf cannot filter a job's final model, and skips no filter. Filter the updates.")

    def _of_our_task(self, task: str, chain: Chain, at_server: bool) -> Iterator[_Place]:
        """The place of a chain on a task that the site's code answers."""
        directions = _directions(chain, at_server)
        note = ""
        if ("cross_site_eval" in self._kinds.values()) if task != "train" else self._trains_at_sites:
            note = _skipped("filters no task that a site gives itself in a client-controlled workflow")
        elif _usual_direction(chain, at_server) not in directions:
            note = _skipped(f"never sends this in the direction {chain.direction!r}")
        if chain.on_results or (not at_server and directions == ("out",)):  # `out` of a site is what it returns
            if task != "evaluate":
                yield _Place("returned", task, on_arrival=at_server, note=note)
        elif task != "submit_model":
            if at_server and not note:
                note = "ccwf applies this filter at each site, to the code's copy. It hides nothing from a site."
            yield _Place("given", task, on_arrival=not at_server, note=note)

    @property
    def _trains_at_sites(self) -> bool:
        return any(kind != "cross_site_eval" for kind in self._kinds.values())


def _between_sites(kind: str, step: str, chain: Chain, directions: tuple[str, ...]) -> Iterator[_Place]:
    """The places of a chain on a task that one site sends another."""
    if step == "ask_for_model" and kind == "cross_site_eval" and chain.on_results:
        note = "ccwf filters each site's own model for all who score it. NVFlare filters the models of other sites."
        yield _Place("returned", "submit_model", on_arrival=False, note=note)
    if kind == "cross_site_eval" or step not in ("learn", "report_learn_result"):
        return
    if chain.on_results:
        yield _Place(
            "returned", "train", on_arrival=False, note=_skipped("finds no weights in the result of this task")
        )
        return
    for direction in directions:
        arrives = direction == "in"
        if step == "report_learn_result":
            note = (
                "ccwf filters every update. NVFlare may skip that of the site that aggregates, so the weights differ."
            )
            yield _Place("returned", "train", on_arrival=arrives, note=note)
        elif kind == "cyclic" and not arrives:
            note = "ccwf filters each model that a site has trained. NVFlare filters the first model and not the last."
            yield _Place("returned", "train", on_arrival=False, after_adding=True, note=note)
        else:
            note = "ccwf filters only the copy of the model that the site's code gets, so the weights may differ."
            yield _Place("given", "train", on_arrival=arrives, note=note)


def _usual_direction(chain: Chain, at_server: bool) -> str:
    return "in" if at_server == chain.on_results else "out"


def _directions(chain: Chain, at_server: bool) -> tuple[str, ...]:
    return ("out", "in") if chain.direction == "inout" else (chain.direction or _usual_direction(chain, at_server),)


def _skipped(reason: str) -> str:
    return f"ccwf applies this filter, so the weights differ: NVFlare skips it, as it {reason}. {_SAME_WEIGHTS}."


def _step(component: Component, config: Config, after_adding: bool) -> Filter | None:
    """The filter that a component describes. None if it has a fault, or is told to do nothing."""
    if component.kind.role != "filter":
        return None
    values = dict(component.values)
    kinds = values.pop("data_kinds")
    values |= {"for_weights": "WEIGHTS" in kinds, "for_differences": "WEIGHT_DIFF" in kinds}
    values["after_adding"] = after_adding
    if component.name == "PercentilePrivacy":
        return PercentilePrivacy(**values)
    if component.name == "SVTPrivacy":
        _check_budget(component, config)
        return SVTPrivacy(**values)
    excluded = values.pop("exclude_vars")
    if not excluded:
        config.findings.note(component.node, "ExcludeVars has no exclude_vars, and so keeps nothing back.")
        return None
    if isinstance(excluded, str):
        return ExcludeVars(pattern=excluded, **values)
    return ExcludeVars(names=frozenset(excluded), **values)


def _check_budget(component: Component, config: Config) -> None:
    whole = component.values["epsilon"]
    parts = [part for key in ("epsilon_threshold", "epsilon_query") if (part := component.values[key]) is not None]
    if any(part >= whole for part in parts) or (len(parts) == 2 and not math.isclose(sum(parts), whole, rel_tol=1e-5)):
        rule = "epsilon_threshold and epsilon_query are the two parts of epsilon"
        config.fault(component.node, f"{rule}, so each must be less than {whole:g}, and their sum must equal it.")
    origin = "SVTPrivacy has the scales of noise of NVFlare 2.8 and later"
    config.findings.note(component.node, f"{origin}. Its noise is secret, so no two runs give the same weights.")

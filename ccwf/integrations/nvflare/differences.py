"""Notes on where NVFlare would give this job another answer, because its own depends on timing or on a bug."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...config.tree import Node
from .apps import App
from .components import Component, Config
from .fedopt import fedopt_differences, optimizing

Note = tuple[Node, str]


def differences(server: Config, apps: Sequence[App], controllers: Sequence[Any], sites: int | None) -> Iterator[str]:
    """Yield each note. `controllers` are the workflows with all overrides, and `sites` how many take part, if known."""
    trained_at_sites = False
    for workflow, controller in zip(server.workflows, controllers, strict=True):
        use = workflow.kind.use
        if use == "cross_site_eval":
            notes = [*_of_evaluation(workflow, controller, apps[0], trained_at_sites)]
        else:
            notes = [*_of_selection(workflow, controller), *_of_training(workflow, controller, sites)]
            notes += (note for app in apps for note in _of_updates(workflow, server, app))
            trained_at_sites |= not workflow.kind.server_controlled
        yield from (place.says(message) for place, message in notes)


def _of_training(workflow: Component, controller: Any, sites: int | None) -> Iterator[Note]:
    if workflow.kind.use == "swarm" and controller.min_responses_required is None:
        wait = f"{controller.wait_time_after_min_resps_received:g} s"
        late = f"With no min_responses_required, NVFlare drops those that come {wait} after the first"
        yield workflow.node, f"ccwf waits for every update. {late}."
    if workflow.kind.use == "swarm" and any(factor != 1 for factor in (controller.site_weights or {}).values()):
        bug = "NVFlare counts the site that aggregates a round with 1"
        yield workflow.node, f"ccwf applies aggregation_weights to every site. {bug}."
    if workflow.kind.use == "cyclic":
        yield from _of_cycle(workflow, controller)
    if workflow.name == "ScatterAndGather":
        enough = workflow.values["min_clients"]
        if "min_clients" in workflow.given and (sites is None or enough < sites):
            early = f"With more than {enough} sites, NVFlare may close a round without the slower ones"
            yield workflow.at("min_clients"), f"ccwf waits for every update. {early}."
        if workflow.values["train_timeout"]:
            yield workflow.at("train_timeout"), "ccwf waits for every update. NVFlare drops those after train_timeout."


def _of_cycle(workflow: Component, controller: Any) -> Iterator[Note]:
    at_server = workflow.kind.server_controlled
    if not controller.participating_clients and (controller.cyclic_order == "fixed" or not at_server):
        argument = "a CyclicController's order" if at_server else "participating_clients"
        advice = f"List them in {argument} for the same order on both"
        yield workflow.node, f"the sites take turns in the job's order, and in NVFlare as they connected. {advice}."


def _of_selection(workflow: Component, controller: Any) -> Iterator[Note]:
    if workflow.values.get("stop_cond"):
        ours = f"{controller.key_metric!r} chooses `best`, in place of any selector, and `last` is the final model"
        theirs = "NVFlare saves as its global model the one after the best, and counts the initial model's score too"
        yield workflow.at("stop_cond"), f"{ours}. {theirs}."
    if controller.key_metric and controller.key_metric_mode is None and controller._direction() == "min":
        advice = "NVFlare takes the highest. Give negate_key_metric, true or false, to settle it"
        yield workflow.node, f"the lowest {controller.key_metric!r} is best, as it sounds like a loss. {advice}."


def _of_updates(workflow: Component, server: Config, app: App) -> Iterator[Note]:
    """Note if a script sends weights where differences are expected, or the reverse, and how an optimizer differs."""
    config = server if workflow.kind.server_controlled else app.config
    owner = workflow if config is server else config.route(f"{workflow.values['task_name_prefix']}_config")
    aggregator = config.referred(owner, "aggregator") if owner else None
    trainer = app.executors.get("train")
    if owner and (optimizer := optimizing(owner, config)):
        yield from fedopt_differences(optimizer, workflow, app)
    if workflow.name == "Cyclic" and trainer and trainer.values.get("params_transfer_type") == "DIFF":
        bug = "NVFlare's Cyclic passes the difference on as if it were the model"
        yield trainer.at("params_transfer_type"), f"ccwf passes on the model that each site trained. {bug}."
    if aggregator is None or trainer is None or "params_transfer_type" not in trainer.values:
        return
    expected = aggregator.values["expected_data_kind"]
    sent = trainer.values["params_transfer_type"]
    if (sent, expected) == ("DIFF", "WEIGHTS") or (
        (sent, expected) == ("FULL", "WEIGHT_DIFF") and not app.says("DIFF")
    ):
        bug = f"NVFlare rejects them all, as expected_data_kind is {expected} and params_transfer_type is {sent}"
        yield aggregator.at("expected_data_kind"), f"ccwf averages the updates. {bug}."


def _of_evaluation(workflow: Component, controller: Any, app: App, trained_at_sites: bool) -> Iterator[Note]:
    for limit in ("eval_task_timeout", "validation_timeout", "timeout"):
        if workflow.values.get(limit) and controller.eval_task_timeout is None:
            late = f"NVFlare leaves out those that take longer than {limit}"
            yield workflow.at(limit), f"ccwf waits for every score. {late}."
    if workflow.kind.server_controlled:
        if controller.evaluatees == "@none" and workflow.values.get("submit_model_task_name"):
            yield workflow.node, "no site's own model is scored, since no executor takes the task that asks for it."
        return
    lists_models = app.persistor is not None and app.persistor.name != "NPModelPersistor"
    if trained_at_sites and lists_models and controller.evaluatees != "@none":
        yield workflow.node, "ccwf scores each site's own model. NVFlare 2.9 scores a global one under the site's name."

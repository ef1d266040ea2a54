"""NVFlare spreads a workflow over the server's file and every site's. Here its parts are put together."""

from collections.abc import Sequence

from ...config.tree import Node
from ...config.typed_values import free_scalar
from .apps import App
from .components import UNKNOWN, Component, Config
from .evaluation import evaluation_arguments
from .executor import EVERYONE
from .fedopt import name_stepped_model, optimizing, strategy_of
from .stop_condition import stopping

_TASK_ARGUMENTS = {
    "learn_task_name": "train",
    "train_task_name": "train",
    "task_name": "train",
    "validation_task_name": "evaluate",
    "submit_model_task_name": "submit_model",
}
_ORDERS = {"FIXED": "fixed", "RANDOM": "random", "RANDOM_WITHOUT_SAME_IN_A_ROW": "random_no_repeat"}
# NVFlare's server-side workflows wait for a training step without limit. This is ten years.
_NO_LIMIT = "315360000"


def translate(workflow: Component, server: Config, apps: Sequence[App], *, secure: bool) -> Node:
    """The workflow as job.yaml would have it. Each app is told which tasks and which model it needs."""
    use = workflow.kind.use
    place = workflow.node
    arguments = {"use": _node(use, place), **workflow.passed(), **_order(workflow, server)}
    if prefix := workflow.values.get("task_name_prefix"):
        arguments["task_name_prefix"] = _node(prefix, place)
    if workflow.kind.server_controlled and use == "cross_site_eval":
        server.referred(workflow, "formatter")
        arguments |= evaluation_arguments(workflow, server, apps)
    else:
        arguments |= _from_halves(workflow, server, apps, secure=secure)
    return Node(_in_our_terms(use, arguments, workflow, server), place.source, place.line)


def _from_halves(workflow: Component, server: Config, apps: Sequence[App], *, secure: bool) -> dict[str, Node]:
    """The arguments that come from each app's half of the workflow, and from the components that it refers to.

    A server-controlled workflow is its own half for every app.
    """
    use = workflow.kind.use
    settings: list[tuple[Node, dict[str, Node]]] = []
    for app in apps:
        config = server if workflow.kind.server_controlled else app.config
        owner = workflow if workflow.kind.server_controlled else _other_half(workflow, config)
        if owner is None:
            continue
        aggregator = config.referred(owner, "aggregator")
        optimizer = optimizing(owner, config)
        app.keep_model(config, owner)
        if workflow.name == "Cyclic":  # which has no argument for the task's name
            app.offer("train", "train", owner.node)
        for argument in _TASK_ARGUMENTS.keys() & owner.values.keys():
            app.offer(_TASK_ARGUMENTS[argument], owner.values[argument], owner.at(argument))
        if use == "cross_site_eval":
            continue
        app.exclude(aggregator or owner)
        own = owner.passed() | (aggregator.passed() if aggregator else {})
        own |= stopping(owner, config) or _selection(config, server, secure=secure)
        if optimizer and use == "cyclic":
            advice = "Use FullModelShareableGenerator, or ScatterAndGather."
            config.fault(optimizer.node, f"ccwf cannot step an optimizer after each site of a cycle. {advice}")
        elif optimizer:
            own["strategy"] = strategy_of(optimizer, config)
            name_stepped_model(optimizer, config, app)
        if _may_close_rounds(app, workflow.given.get("aggr_clients")):
            settings.append((owner.node, own))
    return _agreed(settings, server)


def _order(workflow: Component, server: Config) -> dict[str, Node]:
    """The arguments for a CyclicController's `order`, which is a rule or a list of sites."""
    if "order" not in workflow.given:
        return {}
    node = workflow.given["order"]
    if isinstance(order := workflow.values["order"], list):
        return {"participating_clients": Node([_node(site, node) for site in order], node.source, node.line)}
    if order not in _ORDERS:
        server.fault(node, f"order must be a list of sites or one of {', '.join(_ORDERS)}, not {order!r:.60}.")
        return {}
    return {"cyclic_order": _node(_ORDERS[order], node)}


def _may_close_rounds(app: App, aggregators: Node | None) -> bool:
    """Whether a site of this app may aggregate. In NVFlare, only such a site's settings apply to a round."""
    if aggregators is None or not isinstance(aggregators.value, list) or EVERYONE in app.sites:
        return True
    return any(site.value in app.sites for site in aggregators.value)


def _agreed(settings: list[tuple[Node, dict[str, Node]]], server: Config) -> dict[str, Node]:
    """The settings of all apps as one. `settings` has each app's, with the place of its half of the workflow."""
    agreed: dict[str, Node] = {}
    for _, own in settings:
        for name, node in own.items():
            if _compared(first := agreed.setdefault(name, node)) != _compared(node):
                server.doubt(node, f"{name} must be the same in all apps, and differs at {first.source}:{first.line}.")
    for place, own in settings:
        if name := next((name for name in agreed if name not in own), ""):
            first = agreed[name]
            server.doubt(
                place, f"{name} must be the same in all apps, and is given only at {first.source}:{first.line}."
            )
    return agreed


def _other_half(workflow: Component, client: Config) -> Component | None:
    """The client controller in a site's file that belongs to the server's workflow, if there is a sound one."""
    prefix = workflow.values["task_name_prefix"]
    found = client.route(f"{prefix}_config")
    if found is None or (found.kind is not UNKNOWN and found.kind.use != workflow.kind.use):
        half = workflow.name.replace("Server", "Client")
        client.fault(client.root, f'{workflow.name} needs a {half} here, as the executor of the tasks "{prefix}_*".')
    return found if found and found.kind.use == workflow.kind.use else None


def _selection(config: Config, server: Config, *, secure: bool) -> dict[str, Node]:
    """The arguments that choose `best`. With no negate_key_metric, the metric's name decides the direction."""
    selectors = _selectors(config) or _selectors(server)
    if not selectors:
        return {}
    selector, *others = selectors
    for other in others:
        config.doubt(other.node, "a job has one best model, so it can have only one model selector. Remove this one.")
    values = selector.values
    by_examples = values["weigh_by_local_iter"]
    if secure and "weigh_by_local_iter" not in selector.given:  # NVFlare's default is what a secure job refuses
        by_examples = True
        fact = "a secure job chooses `best` by the mean over examples. NVFlare weighs all sites the same."
        config.findings.note(selector.node, fact)
    arguments = {
        "key_metric": _node(values["key_metric"], selector.at("key_metric")),
        "require_key_metric": _node("false", selector.node),
        "weigh_scores_by_examples": _node(str(by_examples), selector.at("weigh_by_local_iter")),
    }
    if values["negate_key_metric"] is not None:
        mode = "min" if values["negate_key_metric"] else "max"
        arguments["key_metric_mode"] = _node(mode, selector.at("negate_key_metric"))
    return arguments | selector.passed()


def _selectors(config: Config) -> list[Component]:
    return [component for component in config.components.values() if component.kind.role == "selector"]


def _in_our_terms(use: str, arguments: dict[str, Node], workflow: Component, server: Config) -> dict[str, Node]:
    """The arguments with NVFlare's special values and defaults spelled as ccwf's workflows take them."""
    for name, node in list(arguments.items()):
        text = node.value.lower() if isinstance(node.value, str) else ""
        if text == "@all" or (name == "learn_task_timeout" and free_scalar(text) == 0):
            del arguments[name]
        elif text == "@none" and name == "result_clients":
            arguments["result_clients_policy"] = _node("EMPTY", arguments.pop(name))
        elif text == "@none":
            arguments[name] = _node(text, node)
        elif name == "min_clients" and text == "1":  # a site cannot federate alone
            arguments[name] = _node("2", node)
    if "participating_clients" in arguments or workflow.name == "CyclicServerController":
        arguments["site_order"] = _node("listed", workflow.node)
    if "learn_task_timeout" in arguments:
        arguments["require_responses"] = _node("false", workflow.node)
    if use != "cross_site_eval":  # a script's `validate` may draw random numbers, and so change its next training
        arguments["evaluate_rounds"] = _node("false", workflow.node)
    for name, text in workflow.kind.defaults.items():
        arguments.setdefault(name, _node(text, workflow.node))
    if workflow.kind.server_controlled:
        arguments["progress_timeout"] = _node(_NO_LIMIT, workflow.node)
    elif use != "cross_site_eval" and "num_rounds" not in arguments:
        server.fault(workflow.node, f"{workflow.name} needs the argument 'num_rounds'.")
    return arguments


def _node(text: str, place: Node) -> Node:
    return Node(text, place.source, place.line, "str")


def _compared(node: Node) -> object:
    """The node as plain values, so that two nodes can be compared whatever their places."""
    if isinstance(node.value, dict):
        return {key: _compared(entry) for key, entry in node.value.items()}
    return free_scalar(node.value) if isinstance(node.value, str) else list(map(_compared, node.value))

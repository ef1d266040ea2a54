"""The built-in workflows as plain loops in one process, to compare the engine with."""

from dataclasses import dataclass, field

import numpy as np

import ccwf


@dataclass
class History:
    models: list = field(default_factory=list)
    """The model that each round produced."""
    updates: list = field(default_factory=list)
    """For each round, what each site that had examples trained."""


def cyclic(train, model, sites, rounds):
    history = History()
    for round in range(rounds):
        history.updates.append({})
        for site in sites:
            if (result := _train(train, model, site, sites, round)).examples:
                model = history.updates[-1][site] = result.weights
        history.models.append(model)
    return history


def swarm(train, model, sites, rounds):
    history = History()
    for round in range(rounds):
        results = {site: _train(train, model, site, sites, round) for site in sites}
        results = {site: result for site, result in results.items() if result.examples}
        model = {name: _mean(name, results.values(), value.dtype) for name, value in model.items()}
        history.updates.append({site: result.weights for site, result in results.items()})
        history.models.append(model)
    return history


def assert_same(found, expected):
    assert {name: (value.dtype, value.shape) for name, value in found.items()} == {
        name: (value.dtype, value.shape) for name, value in expected.items()
    }, "names, dtypes or shapes differ"
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name].astype(np.float64), value.astype(np.float64), err_msg=name)


def _train(train, model, site, sites, round):
    result = train(_copy(model), ccwf.Context(site=site, sites=tuple(sites), round=round))
    return ccwf.Result(weights=_copy(result.weights), examples=result.examples)


def _copy(weights):
    return {name: np.array(value) for name, value in weights.items()}


def _mean(name, results, dtype):
    total = sum(result.examples * result.weights[name].astype(np.float64) for result in results)
    mean = total / sum(result.examples for result in results)
    return np.asarray(np.rint(mean) if dtype.kind in "iub" else mean).astype(dtype)

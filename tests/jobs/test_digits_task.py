"""The digits job's plain functions, with no engine."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import yaml

import ccwf

FOLDER = Path(__file__).parents[2] / "jobs" / "digits"
JOB = yaml.safe_load((FOLDER / "job.yaml").read_text())
task = SimpleNamespace(**runpy.run_path(str(FOLDER / "task.py")))


def federation(count: int = 4, job_seed: int = 0, **params: Any) -> list[ccwf.Context]:
    sites = tuple(f"site-{number}" for number in range(1, count + 1))
    return [ccwf.Context(site=site, sites=sites, params=JOB["params"] | params, job_seed=job_seed) for site in sites]


def images(ctx: ccwf.Context, part: str) -> set[bytes]:
    return {image.tobytes() for image in task.site_data(ctx)[part][0]}


def same(one: ccwf.Weights, other: ccwf.Weights) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("count", [2, 4, 13])
def test_every_image_is_in_exactly_one_part_of_one_site(count: int) -> None:
    parts = [images(ctx, part) for ctx in federation(count) for part in ("train", "validation", "test")]
    assert all(parts)
    assert sum(map(len, parts)) == len(set().union(*parts)) == 1797


def test_with_more_sites_than_images_a_site_still_has_separate_training_and_test_data() -> None:
    for ctx in federation(2000)[::1999]:
        assert images(ctx, "train") and images(ctx, "test")
        assert images(ctx, "train").isdisjoint(images(ctx, "test"))


def test_any_site_names_work_in_any_order() -> None:
    no = ccwf.Context(site="no", sites=("no", "007"), params=JOB["params"])
    other = ccwf.Context(site="007", sites=("007", "no"), params=JOB["params"])
    assert images(no, "train").isdisjoint(images(other, "train"))


@pytest.mark.parametrize(("mix", "low", "high"), [(JOB["params"]["mix"], 0.75, 1), (1, 0.3, 0.45)])
def test_mix_sets_how_far_three_digits_dominate_a_site(mix: float, low: float, high: float) -> None:
    for ctx in federation(mix=mix):
        counts = np.sort(np.bincount(task.site_data(ctx)["train"][1]))
        assert low < counts[-3:].sum() / counts.sum() < high


def test_the_split_follows_the_job_seed_and_not_the_task_seed() -> None:
    first, later = federation()[0], federation()[0]
    later.seed = 7
    assert images(first, "test") == images(later, "test") != images(federation(job_seed=1)[0], "test")


def test_gradients_match_finite_differences() -> None:
    ctx = federation(hidden=5)[0]
    weights = {name: value.astype(np.float64) for name, value in task.initial_model(ctx).items()}
    x, y = task.site_data(ctx)["train"]
    rng = np.random.default_rng(0)
    for name, gradient in task.gradients(weights, x, y).items():
        step = rng.normal(0, 1e-7, gradient.shape)
        up, down = (task.forward(weights | {name: weights[name] + s}, x)[1][range(len(y)), y] for s in (step, -step))
        assert (down - up).mean() / 2 == pytest.approx((gradient * step).sum(), rel=1e-4)


def test_training_follows_the_seed_keeps_dtypes_and_leaves_its_input_alone() -> None:
    ctx = federation()[0]
    weights = task.initial_model(ctx)
    first = task.train(weights, ctx).weights
    assert same(weights, task.initial_model(ctx))
    assert all(value.dtype == np.float32 for value in first.values())
    ctx.cache.clear()
    assert same(first, task.train(weights, ctx).weights)
    ctx.seed += 1
    assert not same(first, task.train(weights, ctx).weights)


def test_averaging_reaches_95_percent() -> None:
    contexts = federation(split="test")
    weights = task.initial_model(contexts[0])
    for round_ in range(JOB["workflows"][0]["num_rounds"]):
        for index, ctx in enumerate(contexts):
            ctx.seed = round_ * len(contexts) + index
        updates = [task.train(weights, ctx) for ctx in contexts]
        examples = [update.examples for update in updates]
        weights = {name: np.average([u.weights[name] for u in updates], axis=0, weights=examples) for name in weights}
    scores = [task.evaluate(weights, ctx) for ctx in contexts]
    together = np.average([s.metrics["accuracy"] for s in scores], weights=[s.examples for s in scores])

    assert together >= 0.95

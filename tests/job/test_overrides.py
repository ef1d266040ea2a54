from pathlib import Path

import numpy as np
import pytest

import ccwf
from ccwf.job.load import load_job
from ccwf.job.overrides import from_values, parse_flags


@pytest.fixture(autouse=True)
def with_params(job):
    job.write("""
        params: {lr: 0.1, tag: base, augment: true, layers: [8], empty: null, adam: {beta: 0.9}, a.b: 1}
        workflows: [{use: swarm}, {use: cross_site_eval, name: v1.0}]
    """)


def test_flags_add_up_and_are_recorded_as_values(job):
    spec = job.load("lr=1e-3", "params.adam.beta=0.5", "a.b=2", "job.seed=3", "job.sites=no,007", "swarm.patience=~")
    assert (spec.params["lr"], spec.params["adam"], spec.params["a.b"]) == (0.001, {"beta": 0.5}, 2)
    assert (spec.seed, spec.sites) == (3, ("no", "007"))
    assert spec.overrides == {
        "lr": 0.001,
        "params.adam.beta": 0.5,
        "a.b": 2,
        "job.seed": 3,
        "job.sites": ["no", "007"],
        "swarm.patience": None,
    }


def test_an_argument_left_at_its_default_can_be_set(job):
    swarm, scores = job.load("swarm.train_clients=a,b", "v1.0.evaluatees=@none").workflows
    assert (swarm.controller.train_clients, scores.controller.evaluatees) == (["a", "b"], "@none")


def test_the_last_flag_wins_under_either_spelling(job):
    spec = job.load("lr=1", "params.lr=2", "lr=3")
    assert (spec.params["lr"], spec.overrides) == (3, {"lr": 3})


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("augment", "no", False),
        ("augment", "0", False),
        ("tag", "1.10", "1.10"),
        ("tag", "true", "true"),
        ("tag", "#fff: a=b", "#fff: a=b"),
        ("tag", "{site}/x", "{site}/x"),
        ("tag", "", ""),
        ("tag", "null", None),
        ("tag", "!!int 3", 3),
        ("layers", "64,32", [64, 32]),
        ("layers", "[64, a]", [64, "a"]),
        ("adam", "{eps: 1e-8}", {"eps": 1e-8}),
        ("empty", "5", 5),
        ("lr", "'5'", "5"),
    ],
)
def test_a_param_follows_the_type_of_what_it_replaces(job, key, text, value):
    assert repr(job.load(f"{key}={text}").params[key]) == repr(value)


def test_a_number_that_replaces_text_gets_a_note(job):
    (note,) = job.load("tag=32").notes
    assert "is read as text" in note


def test_an_override_does_not_hide_an_unquoted_boolean_word(job):
    assert "job.yaml:1: 'on' would be read as text" in job.write("params: {augment: on}").fault("augment=false")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("lrr=1", "Did you mean 'lr'?"),
        ("params.adam.bta=1", "Did you mean 'params.adam.beta'?"),
        ("seed=1", "Did you mean 'job.seed'?"),
        ("num_rounds=1", "Did you mean 'swarm.num_rounds'?"),
        ("swam.num_rounds=1", "Did you mean 'swarm.num_rounds'?"),
        ("swarm.patiense=1", "Did you mean 'patience'?"),
        ("swarm.use=cyclic", "no such setting"),
        ("job.model=other:model", "no such setting"),
        ("swarm.num_rounds=0", "at least 1"),
        ("augment=maybe", "true or false"),
        ("lr=0,1", "it replaces a number"),
        ("lr=off", "it replaces a number"),
        ("lr=", "the value is empty"),
        ("empty=no", "Write false for a boolean"),
        ("lr=.nan", "not a finite number"),
        ("layers=[1,", "not valid YAML"),
    ],
)
def test_a_bad_override_is_refused_by_name(job, flag, words):
    fault = job.fault(flag)
    assert fault.startswith(f"--set {flag.partition('=')[0]}: ")
    assert words in fault


@pytest.mark.parametrize("flag", ["lr", "=1", ""])
def test_a_flag_needs_a_key_and_a_value(flag):
    with pytest.raises(ccwf.ConfigError, match="KEY=VALUE"):
        parse_flags([flag])


@pytest.mark.parametrize("key", ["lr", "tag", "augment", "layers", "empty"])
def test_python_values_keep_their_type_whatever_they_replace(job, key):
    same = ["1e-3", "no", "", " a,b ", "null", "😀\x85\x7f\n'\"", 1e-9, 1e22, 1.0, 7, True, None, {"<<": [1, "2"]}, []]
    others = [(np.float32(0.5), 0.5), (np.int64(3), 3), (np.True_, True), ((1, 2), [1, 2]), (Path("a/b"), "a/b")]
    for given, value in [*zip(same, same, strict=True), *others]:
        spec = load_job(job.path, from_values({key: given}))
        assert (repr(spec.params[key]), spec.notes) == (repr(value), ())


def test_python_values_reach_arguments_too(job):
    spec = load_job(job.path, from_values({"job.sites": ("a", "b"), "swarm.num_rounds": np.int8(3)}))
    assert (spec.sites, spec.workflows[0].controller.num_rounds) == (("a", "b"), 3)


@pytest.mark.parametrize("value", [float("nan"), [np.inf], object(), {1}, b"x"])
def test_a_python_value_that_cannot_travel_is_refused(value):
    with pytest.raises(ccwf.ConfigError, match=r"^--set lr: "):
        from_values({"lr": value})

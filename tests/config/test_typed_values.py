import pytest

from ccwf.job.load import load_job


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        ("-.5", -0.5),
        ("+5", 5),
        ("0", 0),
        ("0x1F", 31),
        ("True", True),
        ("~", None),
        ("", None),
        ("007", "007"),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
        ("nan", "nan"),
        ("'1e-3'", "1e-3"),
        ("'no'", "no"),
        ("!!str 1", "1"),
        ("!!float 1", 1.0),
        ("{1: [a, 2]}", {"1": ["a", 2]}),
    ],
)
def test_params_follow_yaml_1_2(job, text, value):
    spec = job.write(f"params:\n  x: {text}").load()
    assert repr(spec.params["x"]) == repr(value)
    assert spec.notes == ()


@pytest.mark.parametrize(
    ("text", "advice"), [("no", "false"), ("ON", "true"), ("None", "null"), ("1_000", "1000"), ("0,5", "0.5")]
)
def test_a_param_that_looks_meant_otherwise_is_refused_unless_its_job_has_started(job, text, advice):
    fault = job.write(f"params:\n  x: {text}").fault()
    assert "job.yaml:2: " in fault
    assert advice in fault
    assert load_job(job.path, started=True).params == {"x": text}


@pytest.mark.parametrize("text", ["[a, off]", "{deep: {er: Yes}}", "!!float fast", "!!int 1.5", "!!bool 2", "!!map x"])
def test_a_doubtful_value_is_refused_at_any_depth_and_under_a_tag(job, text):
    assert "job.yaml:2: " in job.write(f"params:\n  x: {text}").fault()


@pytest.mark.parametrize("text", [".nan", "-.inf", "1e999", str(2**64), "9" * 5000, "[[.NaN]]"], ids=lambda t: t[:20])
def test_a_number_that_a_result_could_not_hold_is_refused(job, text):
    assert "not a finite number" in job.write(f"params:\n  x: {text}").fault()


def test_where_a_name_is_expected_the_text_is_the_name(job):
    spec = job.write("""
        name: 1.10
        sites: [no, 007, 1, true, null, 1e3]
        workflows: [{use: swarm, starting_client: no, train_clients: [007, true], key_metric: 1}]
    """).load()
    swarm = spec.workflows[0].controller
    assert (spec.name, spec.sites) == ("1.10", ("no", "007", "1", "true", "null", "1e3"))
    assert (swarm.starting_client, swarm.train_clients, swarm.key_metric) == ("no", ["007", "true"], "1")


@pytest.mark.parametrize(
    ("argument", "text", "value"),
    [
        ("private_p2p", "OFF", False),
        ("private_p2p", "yes", True),
        ("num_rounds", "1e3", 1000),
        ("num_rounds", "010", 10),
        ("num_rounds", "1_000", 1000),
        ("num_rounds", "'5'", 5),
        ("start_task_timeout", "1e-3", 0.001),
        ("starting_client", "null", None),
        ("starting_client", "'null'", "null"),
        ("train_clients", "a", ["a"]),
        ("train_clients", "a, 007", ["a", "007"]),
    ],
)
def test_an_argument_is_read_as_its_type(job, argument, text, value):
    spec = job.write(f"workflows:\n  - use: swarm\n    {argument}: {text}").load()
    assert repr(getattr(spec.workflows[0].controller, argument)) == repr(value)

import pytest

from ccwf.client.strict_loading import loads_strictly


@pytest.mark.parametrize(
    ("source", "strictly"),
    [
        ("net.load_state_dict(flare.receive().params)", True),
        ("got = model.params\nnet.load_state_dict(got, strict=True)\nadam.load_state_dict(saved)", True),
        ("net.load_state_dict(model.params, strict=False)", False),
        ("net.load_state_dict(model.params, False)", False),
        ("net.load_state_dict(first.params)\nnet.load_state_dict(model.params, strict=round == 0)", False),
        ("net.load_state_dict(net.state_dict() | model.params)", False),
        ("net.load_state_dict(", False),
    ],
)
def test_only_a_script_that_would_fail_without_a_tensor_loads_strictly(tmp_path, source, strictly):
    (tmp_path / "train.py").write_text(source)
    assert loads_strictly(tmp_path) == strictly

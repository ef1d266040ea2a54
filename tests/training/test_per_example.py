"""`ccwf.per_example_gradients`, against one backward pass for each example."""

import numpy as np
import pytest

from ccwf.errors import Error
from ccwf.training.per_example import per_example_gradients

torch = pytest.importorskip("torch")
nn = torch.nn
cross_entropy = nn.functional.cross_entropy


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 4)
        self.unused = nn.Linear(1, 1)
        self.head = nn.Linear(4, 3)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, mask=1):
        return self.head((self.embedding(tokens) * mask).sum(dim=1))


class Branching(nn.Linear):
    """vmap cannot run this, and it changes a buffer."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.sum().detach()
        return super().forward(x) * (2 if x.sum() > 0 else 1) * self.seen.clone()


def with_frozen_base():
    net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5).eval(), nn.Tanh(), nn.Linear(5, 3))
    net[0].requires_grad_(False)
    return net


def by_backward(net, inputs, y):
    found = {name: [] for name, value in net.named_parameters() if value.requires_grad}
    for row in range(len(y)):
        net.zero_grad()
        for buffer in net.buffers() if isinstance(net, Branching) else ():
            buffer.zero_()
        cross_entropy(net(*(each[row : row + 1] for each in inputs)), y[row : row + 1]).backward()
        for name, rows in found.items():
            value = net.get_parameter(name)
            rows.append(torch.zeros_like(value) if value.grad is None else value.grad.clone())
    return {name: torch.stack(rows).numpy() for name, rows in found.items()}


@pytest.mark.parametrize("make", [with_frozen_base, Tied, Branching])
def test_the_gradients_are_those_of_a_loop_and_the_module_is_left_alone(make):
    torch.manual_seed(0)
    net = make()
    inputs = (torch.randint(3, (6, 2)), torch.rand(6, 2, 1)) if make is Tied else (torch.randn(6, 4),)
    y = torch.randint(3, (6,))
    before = {name: value.clone() for name, value in net.state_dict().items()}

    found = per_example_gradients(net, cross_entropy, inputs, y)

    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    assert all(value.grad is None for value in net.parameters())
    expected = by_backward(net, inputs, y)
    assert list(found) == list(expected)
    for name, rows in expected.items():
        np.testing.assert_allclose(found[name], rows, atol=1e-5)


def test_inputs_may_be_arrays_or_named_and_a_batch_may_be_empty():
    net = Tied()
    tokens, y = np.array([[0, 1], [2, 2]]), np.array([0, 1])
    plain = per_example_gradients(net, cross_entropy, tokens, y)
    named = per_example_gradients(net, cross_entropy, {"tokens": tokens}, y)
    assert np.array_equal(plain["embedding.weight"], named["embedding.weight"])
    assert per_example_gradients(net, cross_entropy, tokens[:0], y[:0])["embedding.weight"].shape == (0, 3, 4)
    with pytest.raises(Error, match="same number of rows"):
        per_example_gradients(net, cross_entropy, tokens, y[:1])


def test_each_example_has_its_own_dropout_which_no_seed_decides():
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(100, 1, bias=False))
    masks = []
    for _ in range(2):
        state = torch.manual_seed(0).get_state()
        masks += list(per_example_gradients(net, torch.mul, torch.ones(2, 100), torch.ones(2))["1.weight"])
        assert torch.equal(torch.get_rng_state(), state)
    assert set(np.unique(masks)) == {0, 2}
    assert len({mask.tobytes() for mask in masks}) == 4


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.BatchNorm1d(4), "'1' is a batch norm"),
        (nn.BatchNorm1d(4, track_running_stats=False).eval(), "'1' is a batch norm"),
        (nn.InstanceNorm1d(4, track_running_stats=True), "'1' keeps running statistics"),
        (nn.Embedding(4, 4, max_norm=1), "'1' has max_norm"),
    ],
)
def test_a_layer_by_which_one_patient_would_affect_another_is_refused(layer, words):
    with pytest.raises(Error, match=words):
        per_example_gradients(nn.Sequential(nn.Linear(4, 4), layer), torch.mul, torch.ones(2, 4), torch.ones(2))

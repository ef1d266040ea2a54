"""A small network in JAX, on a GPU if the site has one. Its parameters are a flat dict, which is how models travel."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from rows import initial_moments, scaled, scoring_rows, training_rows

import ccwf

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that simulated sites can share a GPU

Parameters = dict[str, jax.Array]


def initial_model(ctx: ccwf.Context) -> dict[str, object]:
    hidden = ctx.params["hidden"]
    classes = len(ctx.params["classes"])
    hidden_key, output_key = jax.random.split(jax.random.key(ctx.seed))
    draw = jax.nn.initializers.lecun_normal()
    return {
        "hidden.kernel": draw(hidden_key, (len(ctx.params["features"]), hidden)),
        "hidden.bias": jnp.zeros(hidden),
        "output.kernel": draw(output_key, (hidden, classes)),
        "output.bias": jnp.zeros(classes),
        "moments": initial_moments(ctx),
    }


def network(parameters: Parameters, x: jax.Array) -> jax.Array:
    """Each class's logit, for scaled features."""
    hidden = jax.nn.relu(x @ parameters["hidden.kernel"] + parameters["hidden.bias"])
    return hidden @ parameters["output.kernel"] + parameters["output.bias"]


def cross_entropy(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(network(parameters, x))[jnp.arange(len(y)), y].mean()


@jax.jit
def step(parameters: Parameters, x: jax.Array, y: jax.Array, lr: float) -> tuple[Parameters, jax.Array]:
    loss, gradients = jax.value_and_grad(cross_entropy)(parameters, x, y)
    return jax.tree.map(lambda value, gradient: value - lr * gradient, parameters, gradients), loss


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y, moments = training_rows(weights, ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    parameters = parameters_of(weights)
    batch_size = ctx.params["batch_size"]
    shuffler = np.random.default_rng(ctx.seed)
    for _ in range(ctx.params["epochs"]):
        for batch in np.split(shuffler.permutation(len(y)), range(batch_size, len(y), batch_size)):
            parameters, loss = step(parameters, x[batch], y[batch], ctx.params["lr"])
    return ccwf.Result(weights={**parameters, "moments": moments}, examples=len(y), metrics={"loss": loss})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = scoring_rows(ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    logits = network(parameters_of(weights), jnp.asarray(scaled(x, weights)))
    return ccwf.Result(examples=len(y), metrics={"accuracy": np.mean(np.argmax(np.asarray(logits), axis=1) == y)})


def parameters_of(weights: ccwf.Weights) -> Parameters:
    """The network's tensors. `moments` stays in NumPy, since JAX would round it to float32."""
    return {name: jnp.asarray(value) for name, value in weights.items() if name != "moments"}

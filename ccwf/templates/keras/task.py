"""A small network in Keras 3. The model travels as a list: the features' scaling, and then the network's weights."""

import os
from importlib.util import find_spec

from rows import Array, initial_moments, scaled, scoring_rows, training_rows

import ccwf

# Keras reads these when it is imported. Without the first it would ask for TensorFlow, installed or not.
os.environ.setdefault("KERAS_BACKEND", next(filter(find_spec, ("tensorflow", "jax", "torch")), "tensorflow"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that simulated sites can share a GPU
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # likewise

import keras


def network(ctx: ccwf.Context) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((len(ctx.params["features"]),)),
            keras.layers.Dense(ctx.params["hidden"], activation="relu"),
            keras.layers.Dense(len(ctx.params["classes"])),
        ]
    )
    model.compile(keras.optimizers.SGD(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def initial_model(ctx: ccwf.Context) -> list[object]:
    keras.utils.set_random_seed(ctx.seed)
    return [initial_moments(ctx), *network(ctx).weights]  # these know which of them are BatchNormalization's statistics


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    moments, *layers = weights.values()
    x, y, moments = training_rows({"moments": moments}, ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    model = restore(layers, ctx)
    model.optimizer.learning_rate = ctx.params["lr"]
    keras.utils.set_random_seed(ctx.seed)
    history = model.fit(x, y, batch_size=ctx.params["batch_size"], epochs=ctx.params["epochs"], verbose=0).history
    return ccwf.Result(weights=[moments, *model.get_weights()], examples=len(y), metrics={"loss": history["loss"][-1]})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    moments, *layers = weights.values()
    x, y = scoring_rows(ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    logits = restore(layers, ctx).predict(scaled(x, {"moments": moments}), batch_size=1024, verbose=0)
    return ccwf.Result(examples=len(y), metrics={"accuracy": (logits.argmax(axis=1) == y).mean()})


def restore(layers: list[Array], ctx: ccwf.Context) -> keras.Model:
    """The network with these weights. It is kept, since Keras would compile a new one in every task.

    The cache may be empty at any task, so an optimizer with momentum has to keep its variables in ctx.state.
    """
    if "network" not in ctx.cache:
        ctx.cache["network"] = network(ctx)
    ctx.cache["network"].set_weights(layers)
    return ctx.cache["network"]

"""A job in which every figure of every site is recognisable, and the search for those in any bytes.

This file is also the job's module, and so travels. That is why it computes its figures and spells out none.
"""

import logging
import random
import struct

import numpy as np

import ccwf

SIGNS = 128  # of an update, after which they repeat
WIDTHS = (1, 2, 4, 8, 32)  # bytes of a number in a model or a sum
ALL_KINDS = {"update", "examples", "metric", "logged value", "log line", "warning"}


def signs_of(site):
    draw = random.Random(f"signs of {site}")
    return np.array([draw.choice((-1, 1)) for _ in range(SIGNS)], np.float32)


def examples_of(site, task):
    """So large that no random bytes hold it, and so alike at all sites that none has most of the weight."""
    return 2**46 + random.Random(f"examples of {site} in {task}").getrandbits(42) | 1


def value_of(site, name):
    return random.Random(f"{name} of {site}").random()


def text_of(site, kind):
    return f"{random.Random(f'{kind} of {site}').getrandbits(64):x}"


def initial_model(ctx):
    return {"w": np.zeros(ctx.params["repeats"] * SIGNS, np.float32)}


def train(weights, ctx):
    """Both the change and the new weights have the site's signs."""
    _tell(ctx)
    if ctx.params.get("fails") and ctx.site == ctx.sites[-1]:
        raise ValueError(text_of(ctx.site, "error text"))
    change = np.tile(signs_of(ctx.site), ctx.params["repeats"]) * 4**ctx.round
    metrics = {"loss": value_of(ctx.site, "train")}
    return ccwf.Result(weights={"w": weights["w"] + change}, examples=examples_of(ctx.site, "train"), metrics=metrics)


def evaluate(weights, ctx):
    _tell(ctx)
    return ccwf.Result(examples=examples_of(ctx.site, "evaluate"), metrics={"loss": value_of(ctx.site, "evaluate")})


def _tell(ctx):
    ctx.log("batch loss", value_of(ctx.site, "logged"))
    ctx._warn(text_of(ctx.site, "warning"))
    print(text_of(ctx.site, "log line"))
    logging.error(text_of(ctx.site, "log line"))


def kinds_found(data, site):
    """The kinds of thing of that site's which the bytes hold."""
    tasks = ("train", "evaluate")
    numbers = {
        "examples": [examples_of(site, task) for task in tasks],
        "metric": [value_of(site, task) * factor for task in tasks for factor in (1, examples_of(site, task))],
        "logged value": [value_of(site, "logged")],
    }
    found = {kind for kind, values in numbers.items() if any(form in data for v in values for form in _forms_of(v))}
    found |= {kind for kind in ("log line", "warning", "error text") if text_of(site, kind).encode() in data}
    return found | {"update"} if _has_signs(data, signs_of(site)) else found


def _forms_of(number):
    """As text, as a float, and as the leading bytes of a whole or fixed-point number, in both orders of bytes."""
    yield repr(number)[:14].encode()
    fixed_point = int(number * 2**128).to_bytes(32).lstrip(b"\0")[:6]
    for form in (struct.pack(">d", number), fixed_point):
        yield form
        yield form[::-1]


def _has_signs(data, signs):
    """Whether some run of floats or integers, of any width, scale and alignment, has these signs."""
    is_negative = np.frombuffer(data, np.uint8) >> 7
    wanted = (signs < 0).astype(np.uint8).tobytes()
    return any(wanted in is_negative[start::width].tobytes() for width in WIDTHS for start in range(width))

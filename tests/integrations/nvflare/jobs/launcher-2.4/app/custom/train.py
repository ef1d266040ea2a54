"""Site K adds K steps to every weight, and counts K times in the average."""

import argparse

import nvflare.client as flare

parser = argparse.ArgumentParser()
parser.add_argument("--step", type=float)
parser.add_argument("--site")
arguments = parser.parse_args()
k = int(arguments.site[-1])

flare.init()
own = None
while flare.is_running():
    model = flare.receive()
    if flare.is_submit_model():
        flare.send(flare.FLModel(params=own))
    elif flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"mean": float(model.params["numpy_key"].mean())}))
    else:
        own = {"numpy_key": model.params["numpy_key"] + k * arguments.step}
        metrics = {"mean": float(model.params["numpy_key"].mean())}
        flare.send(flare.FLModel(params=own, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": k}))

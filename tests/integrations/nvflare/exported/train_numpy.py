"""A step that is not linear, so that the result shows the order of the sites and their weights."""

import numpy as np
import nvflare.client as flare

flare.init()
number = int(flare.get_site_name().rpartition("-")[2])
while flare.is_running():
    model = flare.receive()
    if model is None:
        break
    array = np.sqrt(model.params["numpy_key"]) * np.float32(number + 0.3) + np.float32(model.current_round)
    flare.send(flare.FLModel(params={"numpy_key": array}, meta={"NUM_STEPS_CURRENT_ROUND": 3 * number}))

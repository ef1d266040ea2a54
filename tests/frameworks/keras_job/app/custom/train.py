import keras
import nvflare.client as flare
from net import Net, points

flare.init()
x, y = points(flare.get_site_name())
model = Net()
model.build((None, 3))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])

while flare.is_running():
    for name, weights in flare.receive().params.items():
        model.get_layer(name).set_weights(weights)
    _, accuracy = model.evaluate(x, y, verbose=0)
    model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    params = {layer.name: layer.get_weights() for layer in model.layers}
    flare.send(flare.FLModel(params=params, metrics={"accuracy": accuracy}, meta={"NUM_STEPS_CURRENT_ROUND": len(y)}))

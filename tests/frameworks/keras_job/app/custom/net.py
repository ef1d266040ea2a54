import keras
import numpy as np


class Net(keras.Sequential):
    """Its layers have automatic names, one has no weights, and it is built late. It starts alike on every backend."""

    def __init__(self, input_shape=(None, 3)):
        super().__init__()
        self._input_shape = tuple(input_shape)
        self.add(keras.layers.Dense(8, kernel_initializer=seeded))
        self.add(keras.layers.BatchNormalization(momentum=0.5))
        self.add(keras.layers.ReLU())
        self.add(keras.layers.Dense(2, kernel_initializer=seeded))


def seeded(shape, dtype=None):
    return keras.ops.convert_to_tensor(np.random.default_rng(0).normal(0, 0.3, shape), dtype)


def points(site):
    x = np.random.default_rng(list(site.encode())).normal(size=(32 * int(site[-1]), 3)).astype(np.float32)
    return x, (x.sum(axis=1) > 0).astype(int)

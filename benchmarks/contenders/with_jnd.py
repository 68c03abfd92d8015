import jax
import optax

import jnd
from benchmarks import networks
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from jnd import nn
from jnd import training as loop

KEY = jax.random.key(0)


class Residual(nn.Layer):
    def __init__(self, main, shortcut):
        self.main, self.shortcut = main, shortcut

    def __call__(self, x, ctx=None):
        return self.main(x, ctx) + self.shortcut(x, ctx)


def build(layer):
    match layer:
        case list():
            return nn.Sequential(list(map(build, layer)))
        case networks.Conv():
            return filled(lambda: nn.Conv2d(*layer.arguments, key=KEY), layer)
        case networks.Linear():
            return filled(lambda: nn.Linear(*layer.weight.shape[::-1], key=KEY), layer)
        case networks.Norm():
            norm = nn.BatchNorm2d(len(layer.weight))
            return norm.replace(weight=jnd.array(layer.weight), bias=jnd.array(layer.bias))
        case networks.MaxPool():
            return nn.MaxPool2d(*layer)
        case networks.Dropout():
            return nn.Dropout(layer.rate)
        case networks.Residual():
            return Residual(*map(build, layer))
        case "mean":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return {"relu": nn.ReLU, "relu6": nn.ReLU6, "flatten": nn.Flatten}[layer]()


def filled(make, layer):
    state = {"weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
    return nn.load_state_dict(jax.eval_shape(make), state)


def inference(layers, x):
    model, x = nn.freeze(build(layers)), jnd.array(x)
    forward = jax.jit(lambda model, x: model(x))
    return {"jnd": lambda: jax.block_until_ready(forward(model, x))}


def training(layers, x, labels):
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = loop.TrainState.create(build(layers), optimizer, key=KEY)
    step, batch = loop.make_step(metrics={}), jax.device_put((x, labels))

    def run():
        nonlocal state
        state, scores = jax.block_until_ready(step(state, batch))
        return scores["loss"]

    return {"jnd": run}

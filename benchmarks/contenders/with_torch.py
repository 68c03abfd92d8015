"""torch, channels-last: eager, through `optimize_for_inference`, and through `torch.compile`."""

import functools

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import networks
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Residual(nn.Module):
    def __init__(self, main, shortcut):
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x):
        return self.main(x) + self.shortcut(x)


def build(layer):
    match layer:
        case list():
            return nn.Sequential(*map(build, layer))
        case networks.Conv():
            return filled(nn.Conv2d(*layer.arguments), layer)
        case networks.Linear():
            return filled(nn.Linear(*layer.weight.shape[::-1]), layer)
        case networks.Norm():
            return filled(nn.BatchNorm2d(len(layer.weight)), layer)
        case networks.MaxPool():
            return nn.MaxPool2d(*layer)
        case networks.Dropout(rate):
            return nn.Dropout(rate)
        case networks.Residual():
            return Residual(*map(build, layer))
        case "mean":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "flatten":
            return nn.Flatten()
    return {"relu": nn.ReLU, "relu6": nn.ReLU6}[layer](inplace=True)


def filled(module, layer):
    module.weight.data = torch.tensor(layer.weight)
    if layer.bias is not None:
        module.bias.data = torch.tensor(layer.bias)
    return module


def placed(x):
    return x.to(DEVICE, memory_format=torch.channels_last)


def compiled(model):
    return torch.compile(model, dynamic=False, options={"freezing": not model.training})


def inference(layers, x):
    torch.compiler.reset()
    x = placed(torch.tensor(x))

    def form(prepare):
        # Prepared on the first call, which is the one that is timed as compilation.
        model = functools.cache(lambda: prepare(placed(build(layers)).eval()))
        return torch.no_grad()(lambda: model()(x).cpu())

    return {
        "torch eager": form(lambda model: model),
        "torch optimize": form(lambda m: torch.jit.optimize_for_inference(torch.jit.trace(m, x))),
        "torch compile": form(compiled),
    }


def training(layers, x, labels):
    torch.compiler.reset()
    x, labels = placed(torch.tensor(x)), torch.tensor(labels, device=DEVICE).long()

    def form(prepare):
        model = prepare(placed(build(layers)))
        adamw = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

        def run():
            adamw.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            adamw.step()
            return loss.item()

        return run

    return {"torch eager": form(lambda model: model), "torch compile": form(compiled)}


def flops(layers, x, backward):
    """Those of the direct algorithms. Winograd's needs fewer, and so can pass the matmul rate."""
    with FlopCounterMode(display=False) as counter:
        y = build(layers).to("meta")(torch.empty(x.shape, device="meta"))
        if backward:
            y.sum().backward()
    return counter.get_total_flops()

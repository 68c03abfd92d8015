"""Eager torch, channels-last and under autocast, on the kind of device that JAX has."""

import jax
import torch
import torch.nn.functional as F

from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.contenders.with_torch import build
from benchmarks.device.work import HEAD_WIDTH, depth_of


def chosen_device():
    platform = jax.default_backend()
    if platform == "cpu":
        return "cpu"
    if platform != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use this {platform.upper()}")
    # JAX does both by default: it multiplies in TF32, and times cuDNN's algorithms to pick one.
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    return "cuda"


def stepper(forward, parameters, half, targets, device):
    adamw = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    targets = torch.tensor(targets, device=device).long().flatten()

    def run():
        adamw.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = F.cross_entropy(forward().flatten(0, -2), targets)
        loss.backward()
        adamw.step()
        return loss.item()

    return run


def resnet(work, half):
    device = chosen_device()
    model = build(work.network).to(device, memory_format=torch.channels_last)
    x = torch.tensor(work.inputs).to(device, memory_format=torch.channels_last)
    return stepper(lambda: model(x), model.parameters(), half, work.targets, device)


def gpt(work, half):
    device = chosen_device()
    state = {k: torch.tensor(x, device=device, requires_grad=True) for k, x in work.network.items()}
    ids = torch.tensor(work.inputs, device=device).long()

    def linear(x, name):
        return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"])

    def forward():
        x = F.embedding(ids, state["wte.weight"]) + state["wpe.weight"]
        for at in (f"h.{i}" for i in range(depth_of(state))):
            packed = linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
            heads = packed.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2).chunk(3, 1)
            y = F.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + linear(y.transpose(1, 2).flatten(2), f"{at}.attn.c_proj")
            hidden = F.gelu(linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate="tanh")
            x = x + linear(hidden, f"{at}.mlp.c_proj")
        return F.linear(norm(x, "ln_f"), state["wte.weight"])

    return stepper(forward, state.values(), half, work.targets, device)

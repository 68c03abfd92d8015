import jax
import optax

import jnd
import jnd.nn.functional as F
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.contenders.with_jnd import KEY, build
from benchmarks.device.work import HEAD_WIDTH, depth_of
from jnd import models, nn, training


def stepper(model, objective, work):
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = training.TrainState.create(model, optimizer, key=KEY)
    step = training.make_step(objective=objective)
    batch = jax.device_put((work.inputs, work.targets))

    def run():
        nonlocal state
        state, scores = jax.block_until_ready(step(state, batch))
        return scores["loss"]

    return run


def resnet(work, half):
    def objective(model, batch, ctx):
        x, labels = batch
        return F.cross_entropy(model(x.astype(jnd.bfloat16) if half else x, ctx), labels)

    return stepper(build(work.network), objective, work)


def gpt(work, half):
    def objective(model, batch, ctx):
        ids, targets = batch
        model = jax.tree.map(lambda x: x.astype(jnd.bfloat16), model) if half else model
        return F.cross_entropy(model(ids).flatten(0, 1), targets.reshape(-1))

    vocabulary, width = work.network["wte.weight"].shape
    config = models.GPT2Config(
        vocab_size=vocabulary,
        n_positions=work.inputs.shape[1],
        n_embd=width,
        n_layer=depth_of(work.network),
        n_head=width // HEAD_WIDTH,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    )
    state = {f"transformer.{name}": x for name, x in work.network.items()}
    state["lm_head.weight"] = work.network["wte.weight"]
    model = nn.load_state_dict(jax.eval_shape(lambda: models.GPT2(config, key=KEY)), state)
    return stepper(model, objective, work)

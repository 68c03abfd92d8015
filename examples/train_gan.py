"""Train a GAN on scikit-learn's digits: two optimisers, in a step that `fit` drives."""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from train_cnn import digits

import jnd
import jnd.nn.functional as F
from jnd import io, nn, training

NOISE = 32
OPTIMIZER = optax.adam(optax.exponential_decay(1e-3, 2000, 0.5), b1=0.5)


class Gan(NamedTuple):
    """The state. Any pytree of arrays will do."""

    generator: nn.Layer
    generator_opt: optax.OptState
    critic: nn.Layer
    critic_opt: optax.OptState
    key: jax.Array


def mlp(inputs: int, outputs: int, *, key: jax.Array) -> nn.Sequential:
    keys = jnd.random.split(key, 3)
    return nn.Sequential(
        nn.Linear(inputs, 256, key=keys[0]),
        nn.LeakyReLU(0.2),
        nn.Linear(256, 256, key=keys[1]),
        nn.LeakyReLU(0.2),
        nn.Linear(256, outputs, key=keys[2]),
    )


def descend(loss, model, opt_state):
    value, grads = nn.value_and_grad(loss)(model)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return value, nn.apply_updates(model, updates), opt_state


@jax.jit
def step(gan: Gan, real):
    """Update the critic, and then the generator against it."""
    key, noise_key = jnd.random.split(gan.key)
    noise = jnd.random.normal(noise_key, (len(real), NOISE))

    def critic_loss(critic):
        return (F.softplus(-critic(real)) + F.softplus(critic(gan.generator(noise)))).mean()

    def generator_loss(generator):
        return F.softplus(-critic(generator(noise))).mean()

    d_loss, critic, critic_opt = descend(critic_loss, gan.critic, gan.critic_opt)
    g_loss, generator, generator_opt = descend(generator_loss, gan.generator, gan.generator_opt)
    logs = {"critic_loss": d_loss, "generator_loss": g_loss}
    return Gan(generator, generator_opt, critic, critic_opt, key), logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--out", type=Path, default=Path("runs/gan"), help="run again to resume")
    args = parser.parse_args()

    (images, _), _ = digits()
    keys = jnd.random.split(jnd.random.key(0), 5)
    generator = nn.Sequential(mlp(NOISE, 64, key=keys[0]), nn.Tanh())
    critic = mlp(64, 1, key=keys[1])
    opt_states = [OPTIMIZER.init(nn.parameters(model)) for model in (generator, critic)]
    noise = jnd.random.normal(keys[2], (64, NOISE))

    def draw(gan):
        samples = (gan.generator(noise).reshape(64, 1, 8, 8) + 1) / 2
        io.save_image(args.out / "samples.png", jnd.image.resize(samples, 32, "nearest"))

    gan, _ = training.fit(
        Gan(generator, opt_states[0], critic, opt_states[1], keys[3]),
        np.float32(images.reshape(-1, 64) / 8 - 1),
        step=step,
        steps=args.steps,
        key=keys[4],
        validate_every=500,
        callbacks=[training.Every(500, draw), training.CSVLogger(args.out / "log.csv")],
        checkpoints=args.out,
    )
    draw(gan)
    print(f"the picture is {args.out / 'samples.png'}")


if __name__ == "__main__":
    main()

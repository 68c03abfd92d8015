"""Train a diffusion model (DDPM) on scikit-learn's digits, and draw samples as it goes."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from train_cnn import digits

import jnd
import jnd.nn.functional as F
from jnd import io, nn, training

LEVELS = 100
# The share of the signal's variance that is left at each level of noise: the cosine schedule.
SIGNAL = jnp.cos(jnp.linspace(0.02, 0.98, LEVELS) * jnp.pi / 2) ** 2


class Denoiser(nn.Layer):
    """Guesses the clean image from a noisy one and its level of noise."""

    def __init__(self, width: int = 256, depth: int = 3, *, key: jax.Array) -> None:
        keys = iter(jnd.random.split(key, 3 + 2 * depth))
        self.level = nn.Embedding(LEVELS, width, key=next(keys))
        self.first = nn.Linear(64, width, key=next(keys))
        self.blocks = [
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width, key=next(keys)),
                nn.SiLU(),
                nn.Linear(width, width, key=next(keys)),
            )
            for _ in range(depth)
        ]
        self.last = nn.Linear(width, 64, key=next(keys))

    def __call__(self, x, level):
        hidden, level = self.first(x), 0.1 * self.level(level)
        for block in self.blocks:
            hidden = hidden + block(hidden + level)
        return self.last(hidden)


def denoise(model, batch, ctx):
    """The objective: undo a random amount of noise."""
    (x,) = batch
    level = jnd.random.randint(ctx.key(), (len(x),), 0, LEVELS)
    signal, noise = jnd.asarray(SIGNAL)[level][:, None], jnd.random.normal(ctx.key(), x.shape)
    return F.mse_loss(model(signal**0.5 * x + (1 - signal) ** 0.5 * noise, level), x)


@jax.jit
def sample(model, key, count=64):
    """Images from 0 to 1, made from noise one level at a time."""

    def less_noisy(x, level):
        clean = model(x, jnp.full(count, level)).data.clip(-1, 1)
        now, then = SIGNAL[level], jnp.where(level > 0, SIGNAL[level - 1], 1)
        added = 1 - now / then
        mean = (then**0.5 * added * clean + (now / then) ** 0.5 * (1 - then) * x) / (1 - now)
        noise = jax.random.normal(jax.random.fold_in(key, level), x.shape)
        return mean + (added * (1 - then) / (1 - now)) ** 0.5 * noise, None

    x = jax.random.normal(jax.random.fold_in(key, LEVELS), (count, 64))
    x, _ = jax.lax.scan(less_noisy, x, jnp.arange(LEVELS), reverse=True)
    return (x.clip(-1, 1).reshape(count, 1, 8, 8) + 1) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/diffusion"), help="run again to resume"
    )
    args = parser.parse_args()

    train, held_out = ((np.float32(x.reshape(-1, 64) / 8 - 1),) for x, _ in digits())
    model_key, run_key, sample_key = jnd.random.split(jnd.random.key(0), 3)
    state = training.TrainState.create(
        Denoiser(key=model_key), optax.adam(1e-3), key=run_key, ema=0.995
    )

    def draw(state):
        images = jnd.image.resize(sample(state.ema, sample_key), 32, "nearest")
        io.save_image(args.out / f"samples-{state.step:05}.png", images)

    state, history = training.fit(
        state,
        train,
        objective=denoise,
        steps=args.steps,
        batch_size=128,
        validation=held_out,
        validate_every=500,
        callbacks=[training.Every(500, draw), training.CSVLogger(args.out / "log.csv")],
        checkpoints=args.out,
    )
    draw(state)
    print(f"held-out loss {history['val_loss'][-1]:.4f}; the pictures are in {args.out}")


if __name__ == "__main__":
    main()

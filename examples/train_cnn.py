"""Train a small CNN on scikit-learn's digits, or on a folder of IDX files such as MNIST's."""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import jnd
from jnd import io, nn, training

Images = tuple[np.ndarray, np.ndarray]


def reference_cnn(height: int, width: int, classes: int, *, key: jax.Array) -> nn.Sequential:
    """The network that the benchmarks time. Tiny images are padded, to leave something to pool."""
    keys = jnd.random.split(key, 4)
    padding = 1 if min(height, width) < 16 else 0
    pooled = [(n - 4 + 4 * padding) // 2 for n in (height, width)]
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=padding, key=keys[0]),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=padding, key=keys[1]),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * pooled[0] * pooled[1], 128, key=keys[2]),
        nn.ReLU(),
        nn.Linear(128, classes, key=keys[3]),
    )


def hold_out(images: np.ndarray, labels: np.ndarray) -> tuple[Images, Images]:
    """The first four fifths, and the last."""
    cut = len(labels) * 4 // 5
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def digits() -> tuple[Images, Images]:
    """1,797 images of 8×8, of which a random fifth is held out."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit('The digits come with scikit-learn: pip install ".[examples]"') from None
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return hold_out(data.images[order], data.target[order])


def idx_folder(folder: Path) -> tuple[Images, Images]:
    """The folder's training and test sets. If it has only one set, its last fifth is held out."""
    sets = {}
    for path in sorted(folder.glob("*images*idx3*")):
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        if path.is_file():
            pair = np.asarray(io.load(path, rank=3)), np.asarray(io.load(labels, rank=1))
            sets["train" in path.name] = pair
    if not sets:
        raise FileNotFoundError(f"{folder} has no file named like train-images-idx3-ubyte.gz")
    return (sets[True], sets[False]) if len(sets) == 2 else hold_out(*sets.popitem()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="IDX images and labels")
    parser.add_argument("--epochs", type=int, help="20 for the digits, and 2 for a folder")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="where to write the model (.safetensors or .pt)")
    args = parser.parse_args()
    epochs = args.epochs if args.epochs is not None else 2 if args.folder else 20
    if min(epochs, args.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")

    jnd.tune_cpu()
    try:
        train, test = idx_folder(args.folder) if args.folder else digits()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    mean, std = train[0].mean(), train[0].std()
    train, test = (((x[:, None] - mean).astype(np.float32) / std, y) for x, y in (train, test))

    model_key, run_key = jnd.random.split(jnd.random.key(args.seed))
    classes = int(max(train[1].max(), test[1].max())) + 1
    model = reference_cnn(*train[0].shape[2:], classes, key=model_key)
    steps = epochs * -(-len(train[1]) // args.batch_size)
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-3, steps))
    state = training.TrainState.create(model, optimizer, key=run_key)
    state, history = training.fit(
        state, train, epochs=epochs, batch_size=args.batch_size, validation=test
    )
    print(f"accuracy on {len(test[1])} held-out images: {history['val_accuracy'][-1]:.2%}")
    if args.save:
        io.save(args.save, state.model)


if __name__ == "__main__":
    main()

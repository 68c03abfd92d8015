"""Train the CNN of train_cnn.py on every device, in one process or many.

docs/scaling.md has the commands for several GPUs, Slurm and a TPU pod.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from train_cnn import digits, reference_cnn

import jnd
from jnd import io, training


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=64, help="over all devices")
    parser.add_argument("--fsdp", action="store_true", help="shard the weights and the optimiser")
    parser.add_argument("--accumulate", type=int, default=1, help="parts in which to run a batch")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in and resume from")
    parser.add_argument("--save", type=Path, help="where to write the model (.safetensors or .pt)")
    group = parser.add_argument_group("several processes")
    group.add_argument("--cluster", action="store_true", help="ask Slurm or the TPU pod for them")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or else, process 0's address")
    group.add_argument("--processes", type=int, help="how many there are")
    group.add_argument("--process-id", type=int, help="which one this is, from 0")
    args = parser.parse_args()
    if [args.coordinator, args.processes, args.process_id].count(None) not in (0, 3):
        parser.error("--coordinator, --processes and --process-id go together")
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    return args


def connect(args: argparse.Namespace) -> None:
    """Join the other processes, if there are any. This must come before any array is made."""
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    elif args.cluster:
        jax.distributed.initialize()


def main() -> None:
    args = arguments()
    jnd.tune_cpu()
    connect(args)

    train, test = ((np.float32(x[:, None] / 8 - 1), y) for x, y in digits())
    model_key, run_key = jnd.random.split(jnd.random.key(0))
    model = reference_cnn(8, 8, 10, key=model_key)
    state = training.TrainState.create(model, optax.sgd(0.01, momentum=0.9), key=run_key)
    try:
        state, history = training.fit(
            state,
            train,
            epochs=args.epochs,
            batch_size=args.batch_size,
            validation=test,
            mesh=jax.make_mesh((jax.device_count(),), ("batch",)),
            fsdp=args.fsdp,
            accumulate=args.accumulate,
            checkpoints=args.checkpoints,
        )
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None

    if jax.process_index() == 0:
        print(f"devices: {jax.device_count()}, processes: {jax.process_count()}")
        print(f"training loss: {history['loss'][-1]:.4f}")
        print(f"accuracy on {len(test[1])} held-out images: {history['val_accuracy'][-1]:.2%}")
        if args.save:
            io.save(args.save, state.model)


if __name__ == "__main__":
    main()

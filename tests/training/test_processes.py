import json
import pickle
import signal
import socket

import jax
import numpy as np
import pytest

from jnd import io, nn
from jnd.training import Checkpoints, Every, TrainState, evaluate, placement
from jnd.training._processes import local
from tests.training import research
from tests.training.runs import (
    KEY,
    LABELS,
    OPTIMIZER,
    ROWS,
    assert_same_run,
    finish,
    in_batches,
    linear,
    mlp,
    python,
    run,
    start,
)

# A process must connect before it makes an array, as importing this module does.
LAUNCH = """
import pathlib, sys, jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests.training.test_processes import worker
worker(rank, pathlib.Path(sys.argv[3]))
"""
# Its last batch has one sample, so one process has a batch more than the other.
UNEVEN = [(ROWS[a:b], LABELS[a:b]) for a, b in [(0, 8), (8, 16), (16, 17)]]


class Watched:
    """A dataset that notes how many samples it is asked for."""

    def __init__(self):
        self.asked = []

    def __len__(self):
        return len(ROWS)

    def take(self, indices):
        self.asked.append(len(indices))
        return ROWS[indices], LABELS[indices]


def own_half(batches, rank):
    parts = [(x[4 * rank :][:4], labels[4 * rank :][:4]) for x, labels in batches]
    return [part for part in parts if len(part[0])]


def worker(rank, folder):
    mesh, data = jax.make_mesh((4,), ("batch",)), Watched()
    options = {"mesh": mesh, "fsdp": True, "validation": (ROWS, LABELS)}
    options["checkpoints"] = Checkpoints(folder / "run", every=2)
    run(data, epochs=1, **options)
    state, history = run(data, **options)
    # The last 5 rows are padded to 8, to be placed. The first epoch is read again, to be compared.
    assert data.asked == [4] * 12

    io.save(folder / f"{rank}.pt", state.model)
    facts = [history, evaluate(state.model, (ROWS, LABELS)), state.model(ROWS).tolist()]
    (folder / f"{rank}.json").write_text(json.dumps(facts))

    def preempt_one(where, step):
        if (where, step, rank) == ("step", 7, 1):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        research.with_objective(folder / "research", preempt_one, mesh=mesh)

    streams = [run(own_half(in_batches(), rank), mesh=mesh)]
    streams.append(run(own_half(UNEVEN, rank), start(linear), mesh=mesh))
    # The axis that the rules split spans both processes, which therefore share their rows.
    split = {"mesh": jax.make_mesh((2, 2), ("model", "batch")), "fsdp": True}
    split["rules"] = {"0.weight": jax.P("model"), "4.weight": jax.P(None, "model")}
    io.save(path := folder / f"start-{rank}.pt", start().model)
    model = nn.load_state_dict(jax.eval_shape(mlp), io.load(path, device=placement(**split)))
    in_shards = TrainState.create(model, OPTIMIZER, key=KEY, **split)
    for data in ((ROWS, LABELS), own_half(in_batches(), rank)):
        state, history = run(data, in_shards, **split)
        assert not state.model[0].weight.data.is_fully_addressable
        streams.append((local(state), history))
    plain = [(jax.device_get(jax.tree.leaves(state)), dict(history)) for state, history in streams]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(plain))


@pytest.mark.end_to_end
def test_two_processes_reach_the_result_of_one(tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives listen at the host's name, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    finish(*(python("-c", LAUNCH, address, rank, tmp_path, devices=2) for rank in range(2)))

    alone = state, _ = run(validation=(ROWS, LABELS))
    streams = [run(in_batches()), run(UNEVEN, start(linear)), run(), run(in_batches())]
    for rank in range(2):
        history, scores, outputs = json.loads((tmp_path / f"{rank}.json").read_text())
        model = nn.load_state_dict(state.model, io.load(tmp_path / f"{rank}.pt"))
        assert_same_run((model, history), (state.model, alone[1]))
        assert scores == pytest.approx(evaluate(state.model, (ROWS, LABELS)), rel=1e-5)
        np.testing.assert_allclose(outputs, state.model(ROWS), atol=2e-5)
        got = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        for pair in zip(got, streams, strict=True):
            assert_same_run(*pair)
    # One process had a signal, and both saved.
    assert (tmp_path / "research/7").is_dir()
    assert_same_run(*(research.with_objective(tmp_path / name) for name in ("research", "alone")))
    # What two processes saved in shards, one resumes whole.
    resumed = run(
        validation=(ROWS, LABELS), checkpoints=tmp_path / "run", callbacks=[Every(1, pytest.fail)]
    )
    assert_same_run(resumed, alone)

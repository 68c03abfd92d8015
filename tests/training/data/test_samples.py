"""Samples of any length. The expected values are those of each sample alone, in NumPy."""

import tracemalloc

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import nn
from jnd.training import Samples, batches, evaluate, fit, predict
from jnd.training._data import lengths, packing
from tests.training.runs import KEY, LABELS, ROWS, assert_same_run, linear, run, start

RNG = np.random.default_rng(0)


def texts(count, longest=30, seed=0):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(1, 9, rng.integers(1, longest + 1)).tolist() for _ in range(count)]
    return [{"input_ids": ids, "note": "left out", "label": ids[0] % 3} for ids in rows]


class Bag(nn.Layer):
    """The mean of a text's embeddings, or with `each` the embeddings themselves."""

    def __init__(self, each=False):
        self.table, self.each = nn.Embedding(9, 3, key=KEY), each

    def __call__(self, input_ids, attention_mask=None):
        x = self.table(input_ids)
        if self.each:
            return x
        return (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdims=True)


def bags(model, rows):
    return np.stack([np.asarray(model.table.weight)[row["input_ids"]].mean(0) for row in rows])


def entropy(logits, labels):
    picked = np.take_along_axis(logits, np.asarray(labels)[:, None], 1)[:, 0]
    return (np.log(np.exp(logits).sum(1)) - picked).mean()


def shapes_seen(data, state=0, **options):
    """The shapes of the token ids that a step is given."""
    seen = []

    def step(state, batch):
        seen.append(batch["input_ids"].shape)
        return state, {}

    fit(state, data, step=step, progress=False, **options)
    return seen


@pytest.mark.parametrize("seed", range(6))
def test_every_sample_comes_once_and_whole_in_a_few_shapes(seed):
    rng = np.random.default_rng(seed)
    count, size = int(rng.integers(1, 300)), int(rng.integers(1, 12))
    rows = [row | {"id": i} for i, row in enumerate(texts(count, 900, seed))]
    data, found, shapes = Samples(rows, group=seed % 2), {}, set()
    for batch in batches(data, size, key=jax.random.key(seed)):
        assert list(batch) == ["input_ids", "label", "id", "attention_mask"]
        shapes.add(batch["input_ids"].shape)
        for i, ids, mask in zip(
            batch["id"], batch["input_ids"], batch["attention_mask"], strict=True
        ):
            assert not ids[mask == 0].any() and i not in found
            found[i] = ids[mask == 1].tolist()
    assert found == {i: row["input_ids"] for i, row in enumerate(rows)}
    assert len({length for _, length in shapes}) <= 3
    assert max(length for _, length in shapes) <= max(map(len, found.values()))


def test_a_length_is_added_only_if_it_saves_more_than_it_costs():
    needs = np.array([[10]] * 99 + [[500]])
    assert np.ravel(lengths.choose_buckets(needs, 16)).tolist() == [16, 500]
    assert np.ravel(lengths.choose_buckets(needs[-3:], 1)).tolist() == [500]


def test_grouping_saves_padding_and_still_shuffles():
    rows = texts(400, 400)
    plain, grouped = (shapes_seen(Samples(rows, group=g), batch_size=8) for g in (False, True))
    assert sum(map(np.prod, grouped)) < 0.8 * sum(map(np.prod, plain))
    assert grouped not in (sorted(grouped), sorted(grouped, reverse=True))


def test_samples_are_read_as_they_are_needed_and_a_long_one_still_fits():
    read = []

    def sample(i):
        read.append(i)
        return {"input_ids": [1] * (100 if i == 777 else 1 + i % 20)}

    data = Samples(range(3000), sample)
    assert not read
    shapes_seen(data, batch_size=4, steps=3)
    assert len(read) < 300
    assert {length for _, length in shapes_seen(data, batch_size=100)} == {20, 100}


def kinds(rows):
    yield rows
    yield {name: [row[name] for row in rows] for name in rows[0]}
    yield Samples([({"input_ids": row["input_ids"]}, row["label"]) for row in rows])
    torch, datasets = pytest.importorskip("torch"), pytest.importorskip("datasets")
    yield torch.utils.data.Subset(rows, range(len(rows)))
    yield datasets.Dataset.from_list(rows)


def test_scores_and_outputs_are_those_of_the_samples_alone_and_in_order():
    model, rows = Bag(), texts(11)
    logits, labels = bags(model, rows), [row["label"] for row in rows]
    expected = {"loss": entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).mean()}
    for data in kinds(rows):
        assert evaluate(model, data, batch_size=4) == pytest.approx(expected, rel=1e-5)
        np.testing.assert_allclose(predict(model, data, batch_size=4), logits, atol=1e-6)


@pytest.mark.parametrize("longest", [3, 30])  # The first is also the number of classes.
def test_labels_and_outputs_for_each_token(longest):
    model = Bag(each=True)
    rows = [
        {"input_ids": (ids := r["input_ids"]), "labels": np.mod(ids, 3)} for r in texts(8, longest)
    ]
    table, ids = np.asarray(model.table.weight), np.concatenate([r["input_ids"] for r in rows])
    assert evaluate(model, rows)["loss"] == pytest.approx(entropy(table[ids], ids % 3), rel=1e-5)
    got = np.asarray(predict(model, rows))
    for row, y in zip(rows, got, strict=True):
        np.testing.assert_array_equal(y[: len(row["input_ids"])], table[row["input_ids"]])
        assert not y[len(row["input_ids"]) :].any()
    np.testing.assert_allclose(predict(Bag(), rows), bags(Bag(), rows), atol=1e-6)


def test_a_run_resumes_and_accumulates(tmp_path):
    options = {"data": Samples(texts(20), group=True), "state": start(Bag), "batch_size": 4}
    whole = run(**options, epochs=2)
    run(**options, epochs=2, steps=7, checkpoints=tmp_path)
    resumed = run(**options, epochs=2, steps=10, checkpoints=tmp_path)
    assert_same_run(resumed, whole, atol=0)
    assert_same_run(run(**options, epochs=2, accumulate=2), whole)


def test_other_arrays_take_a_fill_and_give_their_lengths():
    clips = [np.ones((2, n), "f") for n in (3, 1)]
    (batch,) = batches(Samples([{"audio": x} for x in clips], fill={"audio": -1}), 2)
    assert batch["audio"][1].tolist() == [[1, -1, -1]] * 2
    assert batch["audio_lengths"].tolist() == [3, 1]
    (((padded, sizes), labels),) = batches(Samples([(x, 7) for x in clips], fill={0: 0}), 2)
    assert (padded.shape, sizes.tolist(), labels.tolist()) == ((2, 2, 3), [3, 1], [7, 7])
    (batch,) = batches(Samples([{"audio": clips[0]}], fill={"audio": 0}, axis=-1), 2)
    assert batch["audio_lengths"].tolist() == [3]


@pytest.mark.parametrize(
    "rows, options, error, text",
    [
        ([{"x": [1.0]}, {"x": [1.0, 2.0]}], {}, ValueError, r"fill=\{'x': 0\}"),
        ([{"x": [1]}, {"y": [1]}], {}, ValueError, "sample 1: it has the shapes"),
        ([{"x": [1]}, {"x": [2**40]}], {}, OverflowError, "sample 1: the entry 'x'"),
        ([{"x": [1]}], {"fill": {"y": 0}}, ValueError, "fill names 'y'"),
        ([{"x": [[1]]}], {"fill": {"x": 0}}, ValueError, "axis=0"),
        ([{"x": np.uint8([1])}, {"x": []}], {"fill": {"x": -1}}, OverflowError, "another fill"),
        (["a text"], {}, TypeError, "model.tokenize"),
        ([{"x": 1, "label": "sad"}], {}, TypeError, "Number the classes"),
        ([], {}, ValueError, "no samples"),
        (iter([]), {}, TypeError, r"pass list\("),
        ([{"input_ids": [1] * 5}], {"pack": 4}, ValueError, "5 tokens, more than pack=4"),
        ([{"input_ids": [1], "label": 1}], {"pack": 4}, ValueError, "a value for each token"),
    ],
)
def test_bad_samples(rows, options, error, text):
    with pytest.raises(error, match=text):
        list(batches(Samples(rows, **options), 2))


def test_entries_that_the_model_does_not_take_are_not_dropped():
    with pytest.raises(TypeError, match=r"has 'mask', but Bag takes \(input_ids, attention_mask\)"):
        evaluate(Bag(), [{"input_ids": [1], "mask": [1], "label": 0}])
    with pytest.raises(TypeError, match=r"takes \(x\), and the batch has \['image'\]"):
        evaluate(linear(), {"image": ROWS, "label": LABELS})


def test_a_list_of_samples_is_not_a_list_of_batches():
    rows = [{"x": x, "label": y} for x, y in zip(ROWS, LABELS, strict=True)]
    whole = run(state=start(linear))
    for data in (
        rows,
        list(map(list, zip(ROWS, LABELS, strict=True))),
        {"x": ROWS, "labels": LABELS},
    ):
        assert_same_run(run(data, start(linear), batch_size=8), whole, atol=0)
    with pytest.raises(ValueError, match="may be a sample or a batch"):
        run(list(zip(ROWS, ROWS, strict=True)), loss=F.mse_loss, batch_size=16)
    with pytest.warns(UserWarning, match="taken for batches"):
        evaluate(nn.Identity(), [(ROWS, LABELS)], batch_size=4)


@pytest.mark.parametrize("seed", range(5))
def test_packing_wastes_little(seed):
    sizes = np.random.default_rng(seed).integers(0, 60, 300).tolist()
    rows = packing.pack_rows(sizes, 100)
    assert sorted(i for row in rows for i in row) == list(range(300))
    assert max(sum(sizes[i] for i in row) for row in rows) <= 100
    assert len(rows) <= 1.05 * sum(sizes) / 100 + 1


def collated(rows, size, left=False):
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        counts = np.array([len(row["input_ids"]) for row in part])
        mask = (np.arange(counts.max()) < counts[:, None])[:, :: -1 if left else 1]
        ids = np.zeros(mask.shape, int)
        ids[mask] = np.concatenate([row["input_ids"] for row in part])
        labels, notes = ([row[name] for row in part] for name in ("label", "note"))
        yield {"input_ids": ids, "attention_mask": mask * 1, "labels": labels, "note": notes}


def test_ready_batches_are_rounded_up_to_lengths_that_the_data_has():
    rows = texts(200, 500)
    for data in (list(collated(rows, 3)), lambda epoch: collated(rows, 3)):
        shapes = set(shapes_seen(data, epochs=2))
        assert len(shapes) <= 4 and max(shapes)[1] == max(len(r["input_ids"]) for r in rows)
    left = list(collated(rows, 3, left=True))
    assert shapes_seen(left) == [batch["input_ids"].shape for batch in left]
    weighed = [batch | {"weights": batch["input_ids"]} for batch in collated(rows, 3)]
    assert shapes_seen(weighed) == shapes_seen(left)


def test_rounding_changes_no_result_and_a_run_of_such_batches_resumes(tmp_path):
    model, rows = Bag(), texts(12)
    got = predict(model, collated(rows, 4))
    np.testing.assert_allclose(got, bags(model, rows), atol=1e-6)
    options = {"data": lambda epoch: collated(rows, 4), "state": start(Bag), "epochs": 1}
    run(**options, steps=1, checkpoints=tmp_path)
    assert_same_run(run(**options, steps=3, checkpoints=tmp_path), run(**options))


def test_fit_says_which_axis_keeps_it_compiling():
    data = [{"x": ROWS[:2, :n]} for n in range(1, 8)]
    with pytest.warns(UserWarning, match=r"took .* s.*Axis 1 of batch\['x'\].*Samples") as seen:
        run(data, start(nn.Identity, optax.identity()), objective=lambda m, b, ctx: b["x"].sum())
    assert len(seen) == 1 and seen[0].filename.endswith("runs.py")


def test_predict_reads_a_tuple_by_the_models_arguments():
    model, rows = Bag(), texts(4)
    ids, mask, labels, _ = next(collated(rows, 4)).values()
    for data in ((ids, mask), (ids, mask, labels)):
        np.testing.assert_allclose(predict(model, data), bags(model, rows), atol=1e-6)
    each = Bag(each=True)
    np.testing.assert_array_equal(predict(each, (ids, ids)), each(ids))
    with pytest.raises(TypeError, match="may be the model's 'attention_mask' or a target"):
        predict(each, (ids, ids % 2))


def narrow():
    return nn.Linear(512, 2, key=KEY)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fit_does_not_copy_its_data(dtype, tmp_path):
    x, labels, state = np.zeros((2**14, 512), dtype), np.zeros(2**14, int), start(narrow)
    run((x[:8], labels[:8]), state, steps=1, checkpoints=tmp_path / "imports")
    tracemalloc.start()
    try:
        run((x, labels), state, steps=2, checkpoints=tmp_path / "run")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()

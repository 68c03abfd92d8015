"""Text through `fit`, against transformers on one unpadded sample at a time."""

import functools

import jax
import numpy as np
import optax
import pytest

import jnd.nn.functional as F
from jnd import models, nn
from jnd.training import Samples, TrainState, evaluate, fit, make_step
from jnd.training._data import batcher, lengths
from jnd.training._data.repacking import choose_repacker
from jnd.training._steps import next_token
from tests.support.tiny_transformers import saved, torch, transformers

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
IDS = [RNG.integers(1, 37, n) for n in (3, 17, 9, 2, 12, 6)]
CHATS = [
    {"input_ids": x, "labels": np.where(np.arange(len(x)) < len(x) // 2, -100, x)} for x in IDS
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    theirs = saved(folder, "LlamaForCausalLM", num_hidden_layers=1, tie_word_embeddings=True)
    return models.pretrained(folder), theirs


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(next_token, "_MOST_LOGITS", 0)
    monkeypatch.setattr(next_token, "_LEAST_ROWS", 16)


def their_loss(model, rows):
    counts = [(row.get("labels", row["input_ids"])[1:] != -100).sum() for row in rows]
    given = ({"labels": row["input_ids"]} | row for row in rows)
    losses = [model(**{k: torch.tensor(x)[None] for k, x in row.items()}).loss for row in given]
    return sum(n * loss for n, loss in zip(counts, losses, strict=True)) / sum(counts)


def assert_one_step_is_theirs(ours, theirs, loss, data, **options):
    state = TrainState.create(ours, optax.sgd(1.0), key=KEY)
    state, history = fit(state, data, progress=False, **options)
    assert history["loss"] == pytest.approx([loss.item()], rel=1e-4)
    names, weights = zip(*theirs.named_parameters(), strict=True)
    got = nn.state_dict(state.model)
    for name, weight, grad in zip(names, weights, torch.autograd.grad(loss, weights), strict=True):
        np.testing.assert_allclose(got[name], (weight - grad).detach(), atol=2e-4, err_msg=name)


@pytest.mark.parametrize("pack, accumulate", [(None, 2), (20, 1)])
def test_the_gradient_is_that_of_the_samples_alone(llama, pack, accumulate):
    loss = their_loss(llama[1], CHATS)
    assert_one_step_is_theirs(*llama, loss, Samples(CHATS, pack=pack), accumulate=accumulate)


@pytest.fixture
def repacked(monkeypatch):
    """Makes a small batch worth repacking, and checks that it was found so."""
    monkeypatch.setattr(lengths, "TOKENS_A_COMPILATION", 0)
    chosen, choose = [], batcher.choose_repacker
    monkeypatch.setattr(
        batcher, "choose_repacker", lambda *a: chosen.append(choose(*a)) or chosen[-1]
    )
    yield
    assert chosen[0].rows < len(IDS)


def test_so_it_is_with_the_padding_left_out(llama, repacked):
    loss = their_loss(llama[1], CHATS)
    assert_one_step_is_theirs(*llama, loss, Samples(CHATS), batch_size=len(IDS))


@pytest.mark.parametrize("seed", range(4))
def test_repacked_texts_never_overlap(seed):
    sizes = np.random.default_rng(seed).integers(0, 200, (50, 16))
    repacker = choose_repacker(sizes, 100, [200])
    assert repacker.rows * repacker.widths[-1] < 0.9 * 16 * 200 and repacker(5 * sizes[0]) is None
    for texts in sizes:
        packing = repacker(texts)
        slots = [np.arange(a, a + n) for a, n in zip(packing.starts, texts, strict=True)]
        assert len(set(np.concatenate(slots))) == texts.sum()
        assert all(len(set(each // packing.width)) <= 1 for each in slots)


def test_without_labels_every_token_counts_and_any_loss_gets_them_shifted(llama):
    rows = [{"input_ids": ids} for ids in IDS]
    got = evaluate(llama[0], rows)
    assert got["loss"] == pytest.approx(their_loss(llama[1], rows).item(), rel=1e-4)
    guesses = [llama[1](torch.tensor(x)[None]).logits[0, :-1].argmax(1).numpy() for x in IDS]
    hits = np.concatenate(guesses) == np.concatenate([x[1:] for x in IDS])
    assert got["accuracy"] == pytest.approx(hits.mean())
    metrics = {"own": lambda logits, labels: F.cross_entropy(logits.mT, labels)}
    other = evaluate(llama[0], rows, loss=functools.partial(F.cross_entropy), metrics=metrics)
    assert list(other.values()) == pytest.approx([got["loss"]] * 2, rel=1e-5)


def test_the_logits_of_all_tokens_are_never_held(llama):
    adapted = nn.lora(llama[0], rank=2, dropout=0.1, key=KEY)
    state = TrainState.create(adapted, optax.sgd(1.0), key=KEY)
    program = make_step().lower(state, {"input_ids": np.ones((5, 13), np.int32)}).as_text()
    assert "<16x37xf32>" in program
    assert not any(f"{rows}x37xf32>" in program for rows in (12, 13, 60, 64, 65, "4x16"))


def test_a_classifier_learns_from_a_batch_encoding_as_from_the_samples_alone(tmp_path, repacked):
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    theirs = saved(tmp_path, "RobertaForSequenceClassification", num_hidden_layers=1, **settings)
    rows = [{"input_ids": ids.clip(2), "labels": ids[0] % 2} for ids in IDS]
    losses = [theirs(**{k: torch.tensor(x)[None] for k, x in row.items()}).loss for row in rows]
    columns = transformers.BatchEncoding({k: [row[k].tolist() for row in rows] for k in rows[0]})
    assert_one_step_is_theirs(
        models.pretrained(tmp_path), theirs, sum(losses) / len(rows), columns, batch_size=len(IDS)
    )


def test_an_encoder_and_a_decoder_have_lengths_of_their_own(tmp_path):
    theirs = saved(tmp_path, "T5ForConditionalGeneration")
    rows = [{"input_ids": x, "labels": y} for x, y in zip(IDS, IDS[::-1], strict=True)]
    losses = [theirs(**{k: torch.tensor(x)[None] for k, x in row.items()}).loss for row in rows]
    expected = np.average([x.item() for x in losses], weights=[len(row["labels"]) for row in rows])
    assert evaluate(models.pretrained(tmp_path), rows)["loss"] == pytest.approx(expected, rel=1e-4)

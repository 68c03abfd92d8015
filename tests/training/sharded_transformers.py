"""jnd's transformers in shards. test_sharding.py runs these tests, with four or eight devices."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jnd.nn.functional as F
from benchmarks import sharded_memory
from jnd import models, nn, training
from tests.training.runs import KEY, assert_same_run, collectives, drawn, run, start

GRID = jax.make_mesh((jax.device_count() // 2, 2), ("batch", "model"))
SPLIT = {"mesh": GRID, "rules": training.transformer_rules()}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 32, "intermediate_size": 24}
IDS = np.random.default_rng(0).integers(32, size=(8, 6))
IMAGES = np.random.default_rng(0).standard_normal((8, 3, 8, 8), "f")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def llama(**settings):
    return models.Llama(models.LlamaConfig(**TEXT, num_key_value_heads=2, **settings), key=KEY)


def gpt2():
    config = models.GPT2Config(vocab_size=32, n_positions=12, n_embd=16, n_layer=1, n_head=4)
    return models.GPT2(config, key=KEY)


class Translator(nn.Layer):
    def __init__(self):
        self.table = nn.Embedding(32, 16, key=KEY)
        self.body = nn.Transformer(16, 4, 1, 1, 24, batch_first=True, key=KEY)

    def __call__(self, ids, ctx=None):
        return self.body(self.table(ids), self.table(ids[:, :3]), ctx=ctx)


# Each with its input, and the matrices that are to stay whole.
FAMILIES = {
    "llama": (llama, IDS, ""),
    "qwen3": (lambda: llama(model_type="qwen3", tie_word_embeddings=True), IDS, ""),
    "lora": (lambda: nn.lora(llama(), "*_proj", rank=2, key=KEY), IDS, r".*\.lora\..*"),
    "gpt2": (gpt2, IDS, r".*\.wpe\.weight"),
    "bert": (
        lambda: models.Bert(models.BertConfig(**TEXT, head="sequence"), key=KEY),
        IDS,
        r".*(position_embeddings|token_type_embeddings|pooler\.dense|classifier)\.weight",
    ),
    "dinov2": (
        lambda: models.Dinov2(models.Dinov2Config(**SMALL, image_size=8, patch_size=4), key=KEY),
        IMAGES,
        r"embeddings\.mask_token",
    ),
    "vit": (
        lambda: models.ViT(
            image_size=8, patch_size=4, width=16, depth=1, heads=4, hidden=24, key=KEY
        ),
        IMAGES,
        r"fc\.weight",
    ),
    "nn.Transformer": (Translator, IDS, r"table\.weight"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ready_rules_split_every_matrix_of_a_block(family):
    build, _, whole = FAMILIES[family]
    state = nn.state_dict(training.shard(jax.eval_shape(build), **SPLIT))
    matrices = {name: x.data.sharding.spec for name, x in state.items() if x.ndim == 2}
    assert {name for name, spec in matrices.items() if spec == P()} == {
        name for name in matrices if re.fullmatch(whole, name)
    }


def squares(y):
    return (F.tanh(y + 1) ** 2).mean()


@pytest.mark.parametrize("family", ["llama", *map(slow, list(FAMILIES)[1:])])
@pytest.mark.parametrize("fsdp", [False, slow(True)])
def test_tensor_parallel_training_matches_one_device(family, fsdp, gathered_in_groups):
    build, x, _ = FAMILIES[family]
    state = start(build)
    got = run((x,), state, loss=squares, fsdp=fsdp, **SPLIT)
    assert_same_run(got, run((x,), state, loss=squares))
    assert got[1]["loss"][-1] < got[1]["loss"][0]


def test_llamas_heads_and_hidden_units_stay_on_their_devices():
    state = jax.eval_shape(lambda: training.TrainState.create(llama, optax.sgd(1.0), key=KEY))
    lowered = training.make_step(sharded_memory.token_loss, **SPLIT).lower(state, (IDS, IDS))
    assert not collectives(lowered, "(?:all-gather|all-to-all|collective-permute)")


@pytest.mark.parametrize("build, fsdp", [(llama, False), slow(gpt2, False), slow(llama, True)])
def test_a_model_that_is_loaded_into_shards_generates_as_on_one_device(build, fsdp, tmp_path):
    (model := drawn(build)).save_pretrained(tmp_path)
    split = models.pretrained(tmp_path, device=training.placement(fsdp=fsdp, **SPLIT))
    as_fit_would = training.shard(model, fsdp=fsdp, **SPLIT)
    for a, b in zip(*map(jax.tree.leaves, (split, as_fit_would)), strict=True):
        assert a.sharding == b.sharding
    assert split.init_cache(1, 8)[0].keys.data.sharding.spec == P(None, "model")
    got, want = (models.generate(each, [[3, 1, 4, 1, 5], [9, 2]], 6) for each in (split, model))
    assert [row.tolist() for row in got] == [row.tolist() for row in want]


@pytest.mark.slow
@pytest.mark.parametrize("name", sharded_memory.MODELS)
def test_24_blocks_need_under_a_third_of_the_memory_on_eight_devices(name):
    mesh, ids = jax.make_mesh((8,), ("batch",)), np.zeros((8, 128), np.int32)
    build = functools.partial(sharded_memory.MODELS[name], 24, 1024)
    whole, split = (
        sharded_memory.step_bytes(
            build, (ids, ids), loss=sharded_memory.token_loss, mesh=mesh, fsdp=fsdp
        )
        for fsdp in (False, True)
    )
    assert split < whole / 3

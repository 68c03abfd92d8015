"""What every family does with a folder: new heads, saving, narrow weights, and one's own family."""

import dataclasses

import jax
import numpy as np
import pytest

import jnd
from jnd import models, nn
from tests.support.reference import assert_close, randn
from tests.support.tiny_transformers import saved, torch, transformers

KEY = jnd.random.key(0)
IDS = np.random.default_rng(0).integers(2, 37, (2, 9))
run = jax.jit(lambda model, x: model(x))


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("ViTModel", {"qkv_bias": False, "hidden_act": "relu", "image_size": [12, 8]}),
        ("ResNetModel", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
    ],
)
def test_a_bare_body_of_images_is_saved_and_takes_a_head(tmp_path, architecture, settings):
    theirs, x = saved(tmp_path / "a", architecture, **settings), randn(2, 3, 12, 8)
    want, body = theirs(torch.tensor(x))[0], models.pretrained(tmp_path / "a")
    assert_close(run(body, x), want)
    model = models.pretrained(tmp_path / "a", labels=["cat", "dog", "eel"], key=KEY)
    for each, auto in [(body, "AutoModel"), (model, "AutoModelForImageClassification")]:
        each.save_pretrained(tmp_path / "b")
        again, report = getattr(transformers, auto).from_pretrained(
            tmp_path / "b", output_loading_info=True
        )
        assert not any(report.values())
        assert_close(run(each, x), again(torch.tensor(x))[0])
    assert_close(again.base_model(torch.tensor(x))[0].detach(), want)
    assert again.config.id2label[2] == "eel"
    loaded = models.pretrained(tmp_path / "b")
    assert (loaded.labels, loaded.preprocessing) == (model.labels, model.preprocessing)


@pytest.mark.parametrize("name", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_a_vit_trains_with_its_dropout(tmp_path, name):
    saved(tmp_path, "ViTForImageClassification", num_hidden_layers=1, **{name: 0.5})
    model, x = models.pretrained(tmp_path), randn(2, 3, 12, 12)
    train = jax.jit(lambda seed: nn.train(model, x, key=jnd.random.key(seed))[0])
    assert (train(0) != train(1)).all()


def test_notes_in_a_config_do_not_keep_two_models_from_being_averaged(tmp_path):
    for name in "ab":
        saved(tmp_path / name, "BertModel", num_hidden_layers=1, trained_by=name)
    assert len({jax.tree.structure(models.pretrained(tmp_path / name)) for name in "ab"}) == 1


def test_saving_keeps_the_fields_that_jnd_does_not_use(tmp_path):
    fields = {"problem_type": "regression", "bos_token_id": 5, "eos_token_id": [6, 7]}
    saved(tmp_path / "a", "BertForSequenceClassification", num_hidden_layers=1, **fields)
    models.pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    again = transformers.AutoConfig.from_pretrained(tmp_path / "b")
    assert {name: getattr(again, name) for name in fields} == fields
    models.pretrained(tmp_path / "a", labels=["a", "b"], key=KEY).save_pretrained(tmp_path / "b")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "b").problem_type is None


@pytest.mark.parametrize(
    "architecture, settings",
    [("GPT2LMHeadModel", {}), ("LlamaForCausalLM", {}), ("BertForMaskedLM", {})],
)
def test_a_grown_table_keeps_its_tie_and_the_old_logits(tmp_path, architecture, settings):
    theirs = saved(tmp_path, architecture, num_hidden_layers=1, **settings)
    before = models.pretrained(tmp_path)
    model = before.resize_token_embeddings(40)
    assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(before))
    model.save_pretrained(tmp_path)
    got = type(theirs).from_pretrained(tmp_path)(torch.tensor(IDS)).logits.detach()
    want = theirs(torch.tensor(IDS)).logits
    assert_close(got, torch.cat([want, want.mean(2, True).expand(-1, -1, 3)], 2))


@pytest.mark.parametrize("architecture, bits", [("GPT2LMHeadModel", 4), ("LlamaForCausalLM", 8)])
def test_narrow_weights_load_and_save(tmp_path, architecture, bits):
    saved(tmp_path, architecture, num_hidden_layers=1)
    want = nn.quantize(models.pretrained(tmp_path), bits=bits)
    model = models.pretrained(tmp_path, bits=bits)
    model.save_pretrained(tmp_path)
    for each in (model, models.pretrained(tmp_path)):
        jax.tree.map(np.testing.assert_array_equal, nn.state_dict(each), nn.state_dict(want))
        assert each.lm_head.weight.dtype == np.float32
        assert len(jax.tree.leaves(each)) == len(jax.tree.leaves(want))
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnConfig(models.Config):
    widths: tuple[int, ...] = (3, 4)
    shift: float = 0.0
    num_labels: int = 2
    model_type: str = "own"


@models.register(OwnConfig)
class Own(models.Model):
    def __init__(self, config, *, key):
        super().__init__(config)
        self.body = nn.Linear(*config.widths, key=key)
        self.classifier = nn.Linear(config.widths[1], config.num_labels, key=key)

    def __call__(self, x):
        return self.classifier(self.body(x) + self.config.shift)


def test_a_family_of_ones_own(tmp_path):
    model, x = Own(OwnConfig(widths=(2, 5), shift=-1.5), key=KEY), randn(3, 2)
    model.save_pretrained(tmp_path)
    loaded = models.pretrained(tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    np.testing.assert_array_equal(loaded(x), model(x))
    other = models.pretrained(tmp_path, labels=list("abc"), key=KEY, dtype=jnd.bfloat16)
    assert other.classifier.weight.shape == (3, 5) and other.labels == tuple("abc")
    np.testing.assert_array_equal(other.body.weight, model.body.weight.astype(jnd.bfloat16))
    with pytest.raises(ValueError, match="one of jnd's own"):
        models.register(models.BertConfig)(Own)
    with pytest.raises(TypeError, match="model_type"):
        models.register(models.Config)

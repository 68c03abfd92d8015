"""Architectures from torchvision, timm and transformers, small and with random weights.

Each entry makes a module, and a function that gives its keyword inputs for a batch and a size.
"""

import timm
import torch
import torchvision
import transformers

ARCHITECTURES = {}


def images(side, name="x", step=32, frames=()):
    return lambda n, more: {name: torch.randn(n, 3, *frames, side + step * more, side)}


def tokens(n, more, length=8):
    mask = torch.ones(n, length + 5 * more, dtype=torch.int64)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}


def pairs(n, more):
    return tokens(n, more) | {"decoder_input_ids": tokens(n, more, 5)["input_ids"]}


def from_torchvision(name, inputs, **options):
    ARCHITECTURES[f"torchvision {name}"] = (
        lambda: torchvision.models.get_model(name, **options),
        inputs,
    )


def from_timm(name, side=64, **options):
    ARCHITECTURES[f"timm {name}"] = lambda: timm.create_model(name, **options), images(side)


def from_transformers(name, inputs, **options):
    cls = getattr(transformers, name)
    ARCHITECTURES[f"transformers {name}"] = lambda: cls(cls.config_class(**options)), inputs


for name in ("resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"):
    from_torchvision(name, images(64))
for name in ("efficientnet_b0", "regnet_y_400mf", "convnext_tiny"):
    from_torchvision(name, images(64))
from_torchvision("googlenet", images(64), init_weights=False)
from_torchvision("swin_t", images(64))
from_torchvision("lraspp_mobilenet_v3_large", images(64, "input"), weights_backbone=None)
from_torchvision("deeplabv3_mobilenet_v3_large", images(64), weights_backbone=None)
from_torchvision("r2plus1d_18", images(32, frames=[4]))

from_timm("vit_tiny_patch16_224", img_size=64, depth=2)
from_timm("deit3_small_patch16_224", img_size=64, depth=2)
from_timm("beit_base_patch16_224", img_size=64, depth=1)
from_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2)
from_timm("xcit_nano_12_p16_224", depth=2)
from_timm("mixer_s16_224", img_size=64)
from_timm("poolformer_s12")
from_timm("pvt_v2_b0", depths=(1, 1, 1, 1))
from_timm("levit_128s", 224, depth=(1, 1, 1))
from_timm("test_nfnet")
from_timm("mobilevit_xxs")
from_timm("resnest14d")
from_timm("ghostnet_050")
from_timm("maxvit_nano_rw_256", img_size=64, depths=(1, 1, 1, 1))

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SMALL | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
BOTH_SIDES = {"vocab_size": 100, "d_model": 32, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
}
PIXELS = images(32, "pixel_values")

for name in ("BertForMaskedLM", "RobertaModel", "DebertaV2Model", "MPNetModel"):
    from_transformers(name, tokens, **TEXT)
from_transformers("AlbertModel", tokens, **TEXT)
from_transformers("ModernBertModel", tokens, **TEXT, cls_token_id=1, sep_token_id=2)
for name in ("Llama", "Qwen3", "Gemma2", "Phi3", "Mixtral"):
    from_transformers(f"{name}ForCausalLM", tokens, **DECODER)
from_transformers(
    "Qwen3MoeForCausalLM", tokens, **DECODER, num_experts=16, moe_intermediate_size=16
)
from_transformers("GPTNeoXForCausalLM", tokens, **TEXT)
from_transformers("GPT2LMHeadModel", tokens, vocab_size=100, n_embd=32, n_layer=2, n_head=4)
from_transformers("BloomForCausalLM", tokens, vocab_size=100, hidden_size=32, n_layer=2, n_head=4)
from_transformers("MambaForCausalLM", tokens, vocab_size=100, hidden_size=32, num_hidden_layers=1)
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4}
from_transformers("T5ForConditionalGeneration", pairs, **T5, num_layers=1)
from_transformers(
    "SwitchTransformersModel", pairs, **T5, num_layers=2, num_decoder_layers=2, num_experts=4,
    num_sparse_encoder_layers=1, num_sparse_decoder_layers=1,
)  # fmt: skip
from_transformers("BartForConditionalGeneration", pairs, **BOTH_SIDES)
from_transformers(
    "WhisperForConditionalGeneration",
    lambda n, more: {
        "input_features": torch.randn(n, 80, 40),
        "decoder_input_ids": tokens(n, more)["input_ids"],
    },
    **BOTH_SIDES,
    max_source_positions=20,
)
for name in ("Wav2Vec2ForCTC", "WavLMModel"):
    from_transformers(
        name,
        lambda n, more: {"input_values": torch.randn(n, 4000 + 1000 * more)},
        **SMALL,
        conv_dim=[16] * 7,
    )
from_transformers(
    "CLIPModel",
    lambda n, more: tokens(n, more) | PIXELS(n, 0),
    text_config=TEXT,
    vision_config=SMALL | {"image_size": 32, "patch_size": 8},
)
from_transformers("Dinov2Model", PIXELS, **SMALL, image_size=32, patch_size=8)
from_transformers("SegformerForSemanticSegmentation", images(64, "pixel_values"), depths=[1] * 4)
from_transformers("YolosForObjectDetection", PIXELS, **SMALL, image_size=[64, 64])

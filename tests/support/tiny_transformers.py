"""Small models of transformers, with every weight random, saved as users save them."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 37, "intermediate_size": 24, "max_position_embeddings": 40}
SIZES = {
    "GPT2": {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 40},
    "Dinov2": SMALL | {"image_size": 12, "patch_size": 4},
    "Mixtral": TEXT | {"num_key_value_heads": 2, "num_local_experts": 4},
    "Qwen3Moe": TEXT | {"num_key_value_heads": 2, "num_experts": 5, "num_experts_per_tok": 3},
    "DistilBert": {"vocab_size": 37, "dim": 16, "n_layers": 1, "n_heads": 4, "hidden_dim": 24},
    "T5": {"vocab_size": 37, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    | {"decoder_start_token_id": 0},
    "Whisper": {"vocab_size": 37, "d_model": 12, "num_mel_bins": 5, "max_source_positions": 6}
    | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 20}
    | {"decoder_attention_heads": 2, "pad_token_id": 0, "decoder_start_token_id": 3},
    "ViT": SMALL | {"image_size": 12, "patch_size": 4, "intermediate_size": 24},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "Mistral": TEXT | {"num_key_value_heads": 2},
    "Qwen2": TEXT | {"num_key_value_heads": 2},
    "Qwen3": TEXT | {"num_key_value_heads": 1, "head_dim": 6},
}


def saved(folder, architecture, **settings):
    """The model of this class, such as "BertModel", which is also written to `folder`."""
    cls = getattr(transformers, architecture)
    sizes = SIZES.get(cls.config_class.__name__.removesuffix("Config"), TEXT)
    stops = {"bos_token_id": None, "eos_token_id": None} if "vocab_size" in sizes else {}
    torch.manual_seed(0)
    model = cls(cls.config_class(**sizes | stops | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model

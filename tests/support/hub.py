"""Pretrained weights for the tests."""

import pytest


def downloaded(repository, name="model.safetensors"):
    """The path of a file from Hugging Face. Skips the test where it cannot be had."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"{repository} could not be downloaded: {type(error).__name__}")

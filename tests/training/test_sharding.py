import pytest

from tests.training.runs import finish, python, run

LARGE = "tests/training/large_models.py", "tests/training/sharded_transformers.py"


def test_on_four_devices():
    finish(python("-m", "pytest", "-q", "tests/training/on_four_devices.py", *LARGE, devices=4))


@pytest.mark.slow
def test_large_models_on_eight_devices():
    finish(python("-m", "pytest", "-q", "-m", "slow", *LARGE, devices=8))


def test_mistakes():
    with pytest.raises(ValueError, match="fsdp=True needs a mesh"):
        run(fsdp=True)
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        run(mesh=4)

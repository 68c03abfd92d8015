import pytest

from tests.training.runs import finish, python, run

LARGE = "tests/training/large_models.py", "tests/training/sharded_transformers.py"


@pytest.mark.end_to_end
def test_on_four_devices():
    finish(python("-m", "pytest", "-q", "tests/training/on_four_devices.py", *LARGE, devices=4))


@pytest.mark.slow
def test_large_models_on_eight_devices():
    files = *LARGE, "tests/training/unusual_models.py"
    finish(python("-m", "pytest", "-q", "-m", "slow", *files, devices=8), seconds=1800)


def test_mistakes():
    with pytest.raises(ValueError, match="fsdp=True needs a mesh"):
        run(fsdp=True)
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        run(mesh=4)

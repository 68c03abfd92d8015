import pytest

from tests.training.runs import finish, python, run


def test_on_four_devices():
    finish(python("-m", "pytest", "-q", "tests/training/on_four_devices.py", devices=4))


def test_mistakes():
    with pytest.raises(ValueError, match="fsdp=True needs a mesh"):
        run(fsdp=True)
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        run(mesh=4)

import pytest

from jnd.training import _gathering


@pytest.fixture
def gathered_in_groups(monkeypatch):
    """Makes a small model gather its weights a few at a time, as a large one does."""
    monkeypatch.setattr(_gathering, "_LEAST_BYTES", 0)

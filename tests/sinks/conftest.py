import pytest


@pytest.fixture
def quick_seal(monkeypatch):
    """A chunk that is not full goes to the worker, and is committed, almost at once."""
    for module in ("tape.ring", "sinks.episodes.sink"):
        monkeypatch.setattr(f"recordkit.{module}.SEAL_SECONDS", 0.01)

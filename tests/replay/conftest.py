import pytest

from jaxreplay.replay import flusher


@pytest.fixture
def only_asked_flushes(monkeypatch):
    monkeypatch.setattr(flusher, "_DELAY", 1e6)

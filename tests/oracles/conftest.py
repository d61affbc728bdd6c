import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A place for a checkpoint whose conversions stay out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "tiny"

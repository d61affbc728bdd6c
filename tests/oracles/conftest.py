from contextlib import ExitStack
from functools import partial

import pytest

# Only `make oracles` installs these. Every other target collects this folder too, and must not fail without them.
for module in ("torch", "transformers", "llama_cpp"):
    pytest.importorskip(module, reason="`make oracles` installs what these tests need")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A place for a checkpoint whose conversions stay out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "tiny"


@pytest.fixture
def open_context():
    """Opens llama.cpp contexts, and frees them after the test."""
    from tests.oracles import llama_drafts

    with ExitStack() as stack:
        yield partial(llama_drafts.open_context, stack)

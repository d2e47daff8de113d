import pytest


@pytest.fixture
def runner(target, monkeypatch):
    """A target whose implementation every operator must use; falling back is then an error."""
    monkeypatch.setenv("DSA_IMPLEMENTATION", target.implementation)
    with target.as_a_user():
        yield target

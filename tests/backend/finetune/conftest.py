import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture
def runner(target, monkeypatch):
    """A target whose implementation every operator must use; falling back is then an error."""
    monkeypatch.setenv("DSA_IMPLEMENTATION", target.implementation)
    with target.as_a_user():
        yield target


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its precision and accumulation steps belong to the process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()

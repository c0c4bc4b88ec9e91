"""The kit as pytest fixtures. Every pytest run on the machine loads this, so it imports nothing heavy until asked."""

from collections.abc import Callable
from typing import Any

import pytest

from fedctl import testing


@pytest.fixture(scope="session")
def run_scripted() -> Callable[..., Any]:
    """Runs a workflow against clients that give scripted replies."""
    return testing.run_scripted


@pytest.fixture(scope="session")
def check_workflow() -> Callable[..., list[str]]:
    """Checks that a workflow repeats, survives dropouts, resumes exactly and leaks no models."""
    return testing.check_workflow


@pytest.fixture(scope="session")
def check_executor() -> Callable[..., list[str]]:
    """Checks that an executor gives the local one's results, stops when cancelled and leaves nothing behind."""
    return testing.check_executor

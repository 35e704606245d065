import functools

import pytest

from tests.serving.served import train_and_export


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Trains and exports each model once, when it is first asked for."""
    return functools.cache(lambda name: train_and_export(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def shop(served):
    return served("shop")

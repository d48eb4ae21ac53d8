from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def scripts():
    return Path(__file__).parent / "scripts"


@pytest.fixture(scope="session")
def example():
    return Path(__file__).parents[3] / "examples/mindspore/data_parallel.py"

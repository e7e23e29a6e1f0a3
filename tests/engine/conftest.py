import random

import pytest

from tests.support.random_models import ARCHITECTURES, Shape, write_random_model


@pytest.fixture(scope="package")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    return {name: write_random_model(folder / f"{name}.gguf", name, Shape(layers=4)) for name in ARCHITECTURES}


@pytest.fixture
def rng():
    return random.Random(0)

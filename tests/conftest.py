# ruff: noqa: E402
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support.harness", "tests.support.wires")

from app.hub import pull
from tests.support.harness import serving
from tests.support.puppet import write_puppet
from tests.support.scripts import CHATML, SCRIPTS
from workers.settings import DEFAULT_MODEL

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def puppet_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "puppet.gguf"
    write_puppet(path, CHATML, SCRIPTS)
    return path


@pytest.fixture(scope="session")
def puppet(puppet_path):
    """A server with default settings, shared by all tests that leave it as they found it."""
    with serving(puppet_path) as server:
        yield server


@pytest.fixture(scope="session")
def smol_path():
    return pull(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def smol(smol_path):
    with serving(DEFAULT_MODEL) as server:
        yield server

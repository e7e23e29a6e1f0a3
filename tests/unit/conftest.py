import pytest
from huggingface_hub import constants

from tests.support.hub_fakes import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub on loopback, and empty caches."""
    with running_hub() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hf", "XDG_CACHE_HOME": tmp_path / "cache"}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        # The client read the environment when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.chdir(tmp_path)
        yield hub

import os
import re

import pytest

from app.keys import Keyring
from app.launch import survey
from app.settings import ALL_FIELDS, load_settings
from app.settings_page import refresh
from tests.support.harness import ROOT
from workers.errors import StartupError

PAGE = ROOT / "docs/configuration.md"


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LASTWORD_")]:
        monkeypatch.delenv(name)

    def load(config, keys=None, **flags):
        (tmp_path / "lastword.toml").write_text(config)
        if keys is not None:
            (tmp_path / "keys.toml").write_text(keys)
            flags["keys_file"] = str(tmp_path / "keys.toml")
        return load_settings({"config": str(tmp_path / "lastword.toml"), **flags})

    return load


def test_the_page_is_not_stale():
    page = PAGE.read_text()
    assert page == refresh(page), "run: python -m app.settings_page docs/configuration.md"
    assert [name for name in ALL_FIELDS if f"| `{name}` |" not in page] == []


def test_the_pages_example_means_what_it_says(load, tmp_path):
    config, keys = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "keys.toml").write_text(keys)
    settings = load(config)
    assert [(model.name, model.gpus, model.max_running) for model in settings.models] == [
        ("chat", ("0", "1"), 32),
        (None, ("2+3",), 32),
        ("embed", ("none",), 32),
    ]
    assert settings.models[1].model == str(tmp_path / "models/large.gguf")
    nightly = Keyring(settings.server).identify("replace-2")
    assert (nightly.name, nightly.max_concurrent, nightly.priority) == ("nightly", 16, 0)


def test_a_flag_beats_a_variable_which_beats_the_file(load, monkeypatch):
    for name, value in {"PORT": "2", "THREADS": " 2 ", "MAX_RUNNING": "", "SPECULATION": "false"}.items():
        monkeypatch.setenv(f"LASTWORD_{name}", value)
    settings = load("port = 1\nthreads = 1\nmax_running = 1\n[[models]]\nmax_running = 5", port="3", aliases="a, b,")
    (model,) = settings.models
    assert (settings.server.port, model.threads, model.max_running) == (3, 2, 5)
    assert (model.speculation, model.aliases) == (False, ("a", "b"))


def test_a_file_saved_on_windows_is_read(load):
    assert load("\ufeffport = 1\r\nthreads = 2\r\n").server.port == 1


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("prot = 1", "Unknown setting prot in .*lastword.toml. Did you mean port?"),
        ("max-running = 1", "Did you mean max_running?"),
        ("[[models]]\nport = 1", r"port .* under \[\[models\]\]"),
        ("[models]\nmodel = 'a'", r"give each model a \[\[models\]\] table"),
        ("port = ", "is not TOML.*line 1|is not TOML.*end of document"),
        ("port = 70000", "port = 70000.*65535"),
        ("port = 80.5", "Not a valid integer"),
        ("threads = true", "Not a valid integer"),
        ("drain_timeout = inf", "drain_timeout = inf"),
        ("log_level = 'loud'", "one of: debug"),
        ("aliases = { a = 1 }", "Not a list"),
        ("gpus = true", "Not a list"),
        ("chat_template_kwargs = '{'", "Not valid JSON"),
        ("api_key = 12345", r"api_key\. Not a valid string"),
        ("name = 'n'\n[[models]]\nmodel = 'a/b'\n[[models]]\nmodel = 'c/d'", "name belongs in one of"),
        ("[[models]]\nmodel = 'a/b'\n[[models]]\nname = 'c'", "needs a model"),
        ("[[models]]\nmodel = 'a/b'\n[[models]]\nmodel = 'c/d'\naliases = ['a/b']", "Two models answer to a/b"),
    ],
)
def test_a_fault_in_the_file_is_named(load, config, says):
    with pytest.raises(StartupError, match=says):
        survey(load(config))


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ("", "needs a table for each key"),
        ("app = 'secret'", "needs a table for each key"),
        ("[app]\npriority = 1", "app must be printable ASCII, and not empty"),
        ("[app]\nkey = 'secret\u00a0x'", "app must be printable ASCII"),
        ("[app]\nkey = 'secret'\nmax_concurent = 1", "Did you mean max_concurrent?"),
        ("[app]\nkey = 'secret'\nmax_concurrent = 0", r"under \[app\] in .*keys.toml: max_concurrent = 0"),
        ("[a]\nkey = 'secret'\n[b]\nkey = 'secret'", "Two keys have the same"),
    ],
)
def test_a_fault_in_the_keys_is_named_without_the_key(load, keys, says):
    with pytest.raises(StartupError, match=says) as caught:
        Keyring(load("", keys).server)
    assert "'secret" not in str(caught.value)

"""The server's settings, and the reading of all settings: flags over variables over the file over defaults."""

import dataclasses
import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from marshmallow import ValidationError, fields, validate

from workers.errors import StartupError
from workers.settings import ModelSettings, setting

T = TypeVar("T")
ENV_PREFIX = "LASTWORD_"


@dataclass(frozen=True)
class ServerSettings:
    config: str | None = setting(None, "A TOML file of these settings, with a [[models]] table for each model.")
    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs a key.")
    port: int = setting(8000, "The port to listen on.", least=0, most=65535)
    api_key: str | None = setting(None, "The one key that callers must send.", secret=True)
    keys_file: str | None = setting(None, "A TOML file of named keys, each with its own limit and priority.")
    allow_no_key: bool = setting(False, "Serve without a key on an address other than loopback.")
    http_workers: int | None = setting(
        None, "HTTP processes. By default one for every four cores, up to four.", least=1
    )
    max_open_requests: int = setting(
        512, "Requests that one HTTP process holds, queued ones included.", least=1, most=8192
    )
    max_queue_requests: int = setting(256, "Requests that may wait for one worker.", least=0)
    max_queue_tokens: int = setting(1 << 21, "Prompt tokens that may wait for one worker.", least=0)
    max_queue_seconds: float = setting(60.0, "How long a request may wait before it gets 503.", least=0.01)
    request_timeout: float = setting(
        570.0, "Seconds after which any reply ends, with the cause `deadline`.", least=0.01
    )
    drain_timeout: float = setting(45.0, "Seconds that running replies get to finish after SIGTERM.", least=0)
    stall_timeout: float = setting(
        30.0, "Seconds that a client has to send its headers, and may later leave its socket blocked.", least=0.1
    )
    keepalive_interval: float = setting(15.0, "Seconds of silence after which a stream gets a comment.", least=0.01)
    freeze_timeout: float = setting(
        60.0, "Seconds without progress after which a worker or the supervisor is replaced.", least=1
    )
    max_body_mb: int = setting(16, "The largest request body.", least=1)
    log_level: str = setting(
        "info", "At debug, all of llama.cpp's own log is shown.", choices=("debug", "info", "warning", "error")
    )


@dataclass(frozen=True)
class Settings:
    server: ServerSettings
    models: tuple[ModelSettings, ...]


ALL_FIELDS = {field.name: field for kind in (ServerSettings, ModelSettings) for field in dataclasses.fields(kind)}
_PATHS = ("keys_file", "chat_template", "model")
_IDENTITY = ("model", "revision", "name", "aliases")  # what the tables of several models cannot share


def value_type(field: dataclasses.Field[Any]) -> type:
    """Without `| None`, and without the types of a container's items."""
    declared = get_args(field.type)[0] if type(None) in get_args(field.type) else field.type
    kind: type = get_origin(declared) or declared  # type: ignore[assignment]
    return kind


def load_settings(flags: Mapping[str, Any]) -> Settings:
    variables = {name: value for name, value in os.environ.items() if name.startswith(ENV_PREFIX)}
    reject_unknown(variables, [ENV_PREFIX + name.upper() for name in ALL_FIELDS], "the environment")
    given = {name.removeprefix(ENV_PREFIX).lower(): value for name, value in variables.items() if value.strip()}
    given |= {name: value for name, value in flags.items() if value is not None}

    path = given.get("config")
    document = read_toml(path) if path else {}
    tables = document.pop("models", [{}])
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise StartupError(f"{path}: give each model a [[models]] table of its own.")
    reject_unknown(document, ALL_FIELDS, str(path))
    for table in tables:
        reject_unknown(table, (field.name for field in dataclasses.fields(ModelSettings)), f"{path}, under [[models]]")
    for table in (document, *tables):
        _anchor_paths(table, Path(path or ".").parent)
    if "model" in given:
        tables = tables if len(tables) == 1 else [{}]
    if len(tables) > 1:
        if shared := [name for name in _IDENTITY if name in document | given]:
            raise StartupError(f"{shared[0]} belongs in one of the [[models]] tables, as there are several.")
        if not all("model" in table for table in tables):
            raise StartupError(f"{path}: each [[models]] table needs a model.")
    models = tuple(build(ModelSettings, document | table | given) for table in tables)
    return Settings(build(ServerSettings, document | given), models)


def read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not TOML in UTF-8: {error}") from None


def reject_unknown(names: Iterable[str], known: Iterable[str], where: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise StartupError(f"Unknown setting {name} in {where}.{hint}")


def build(kind: type[T], values: Mapping[str, Any], where: str = "") -> T:
    """Make a settings class from typed values, or from the text of flags and variables."""
    chosen = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name in values:
            try:
                chosen[field.name] = _convert(field, values[field.name])
            except (ValidationError, ValueError) as error:
                shown = "" if field.metadata.get("secret") else f" = {values[field.name]!r}"
                reason = " ".join(map(str, error.messages)) if isinstance(error, ValidationError) else "Not valid JSON."
                raise StartupError(f"Bad setting{where}: {field.name}{shown}. {reason}") from None
    return kind(**chosen)


def _convert(field: dataclasses.Field[Any], value: Any) -> Any:
    kind, rules = value_type(field), field.metadata
    if kind is tuple:
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int) for item in items):
            raise ValidationError("Not a list of names.")
        return tuple(filter(None, (str(item).strip() for item in items)))
    is_text = isinstance(value, str)
    if kind is dict:
        return fields.Dict().deserialize(json.loads(value) if is_text else value)
    bounds = validate.Range(rules.get("least"), rules.get("most"))
    readers: dict[type, fields.Field[Any]] = {
        str: fields.String(validate=validate.OneOf(rules["choices"]) if "choices" in rules else None),
        bool: fields.Boolean(),
        int: fields.Integer(validate=bounds, strict=not is_text),
        float: fields.Float(validate=bounds),
    }
    return readers[kind].deserialize(value.strip() if is_text else value)


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """A path in the file is relative to the file, wherever the server is started."""
    for name in _PATHS:
        if isinstance(value := table.get(name), str):
            anchored = folder / Path(value).expanduser()
            if name != "model" or anchored.exists() or value.endswith(".gguf"):
                table[name] = str(anchored)

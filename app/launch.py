"""From settings to running model workers. Heavy imports stay in children, as HTTP workers fork from this process."""

import importlib
import ipaddress
import os
import pickle
import re
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from app.keys import Keyring
from app.settings import ServerSettings, Settings
from workers.errors import StartupError
from workers.model_file import ModelFile
from workers.plan import DEVICE_ORDER, ModelPlan, Survey
from workers.pool.children import python_module, tethered
from workers.pool.election import elect
from workers.pool.run_directory import SUPERVISOR, RunDirectory
from workers.pool.watchdog import Watchdog
from workers.settings import ModelSettings
from workers.sizing import placement

_POLL_SECONDS = 0.02


def served_name(settings: ModelSettings) -> str:
    path = Path(settings.model).expanduser()
    if settings.name:
        return settings.name
    if path.is_dir():
        return path.resolve().name
    return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem) if path.exists() else settings.model.partition("@")[0]


def survey(settings: Settings) -> Survey:
    """Fetch the models and plan their workers. No download comes before a fault that could be found at once."""
    server, names = settings.server, list[str]()
    for model in settings.models:
        names += {served_name(model), *model.aliases}
        if model.chat_template and not Path(model.chat_template).is_file():
            raise StartupError(f"chat_template: there is no file {model.chat_template}.")
        if model.cache_tokens and (model.context_length or 0) > model.cache_tokens:
            raise StartupError("cache_tokens must be at least context_length, or the longest request could not run.")
        placement.named_cores(model)
        if (model.gpus not in ((), ("none",)) or model.gpu_layers) and not Path(model.model).exists():
            placement.named_gpus(model, _size([]).devices)
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"Two models answer to {twice[0]}. Give one another name.")
    common = server.freeze_timeout, server.log_level
    return _size(
        [ModelPlan(served_name(model), ModelFile.open(fetch(model)), model, *common) for model in settings.models]
    )


def _size(models: list[ModelPlan]) -> Survey:
    with open(os.memfd_create("sizing"), "r+b", buffering=0) as channel:
        channel.write(pickle.dumps(models))
        channel.seek(0)
        descriptors = [channel.fileno(), *(each for model in models for each in model.file.descriptors)]
        options: dict[str, Any] = {"pass_fds": descriptors, "stderr": subprocess.PIPE, "preexec_fn": tethered()}
        process = python_module("workers.sizing", channel.fileno(), env=DEVICE_ORDER, **options)
        errors = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode:
            raise StartupError(
                f"llama.cpp failed on {', '.join(m.file.path for m in models) or 'this machine'}: {errors[-500:]}"
            )
        channel.seek(0)
        result: Survey | StartupError = pickle.loads(channel.read())
    if isinstance(result, StartupError):
        raise result
    return result


def fetch(model: ModelSettings) -> str:
    """The GGUF's path. A failure has printed its own message."""
    revision = ["--revision", model.revision] if model.revision else []
    process = python_module(
        "app.cli", "pull", *revision, "--", model.model, stdout=subprocess.PIPE, preexec_fn=tethered()
    )
    output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(1)
    return os.fsdecode(output).strip()


def check_exposure(host: str, settings: ServerSettings, keyring: Keyring) -> None:
    try:
        addresses = [str(info[4][0]) for info in socket.getaddrinfo(host or "0.0.0.0", None)]
    except (OSError, UnicodeError):
        raise StartupError(f"host: {host} is not an address or a name of this machine.") from None
    if not (keyring or settings.allow_no_key or all(ipaddress.ip_address(a).is_loopback for a in addresses)):
        raise StartupError(
            f"Listening on {host} without a key would let anyone who reaches it use the model. "
            "Set LASTWORD_API_KEY or keys_file, or pass --allow-no-key."
        )


def check_port(host: str, port: int) -> None:
    """gunicorn would find out only after the models had loaded, and then try five times."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise StartupError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another with --host or --port."
        ) from None


def start_workers(directory: RunDirectory) -> None:
    """Returns once every worker serves."""
    places = range(len(directory.plans))
    supervisor = elect(directory)
    watchdog = Watchdog(directory.plans[0].freeze_timeout, _POLL_SECONDS)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(directory.path)  # read on import
    importlib.import_module("app.factory")  # while the models load, so that a forked HTTP worker serves at once
    while not all(directory.ready(index) for index in places):
        if failure := next(filter(None, map(directory.failure, places)), None):
            raise StartupError(failure)
        if supervisor and supervisor.poll() is not None:
            raise StartupError("The supervisor ended before the models were loaded.")
        if watchdog.has_expired(directory.last_beat(SUPERVISOR)):
            raise StartupError("The supervisor froze before the models were loaded.")
        time.sleep(_POLL_SECONDS)

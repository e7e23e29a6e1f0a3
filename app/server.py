"""gunicorn's configuration and hooks. This runs in the master, whose state HTTP workers inherit when they fork."""

import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import orjson

from app import launch, metric_files
from app.http_worker import HttpWorker
from app.keys import Keyring
from app.master import EXIT_MARGIN_SECONDS, Master
from app.settings import Settings, load_settings
from app.slots import EXTRA_SLOTS
from workers.errors import StartupError
from workers.logs import configure_logging
from workers.pool.election import kill_supervisor
from workers.pool.hardware import usable_cores
from workers.pool.run_directory import RunDirectory

log = logging.getLogger("lastword.server")
_SPARE_THREADS = EXTRA_SLOTS + 32  # and for probes and refusals while every slot is taken
_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "a greeting", "documents": ["Hello!", "Goodbye."]}),
}
_REMEDY = "Start it with `lastword serve`, or with `gunicorn -c deploy/gunicorn.conf.py wsgi:app`."


@dataclass
class Deployment:
    settings: Settings
    keyring: Keyring
    hosts: tuple[str, ...] = ()
    directory: RunDirectory | None = None
    lease: int | None = None
    master: Master | None = None


_deployment: Deployment | None = None


def current() -> tuple[Settings, Keyring, RunDirectory]:
    if _deployment is None or _deployment.directory is None:
        print(f"Error: lastword needs its own gunicorn configuration, without --preload. {_REMEDY}", file=sys.stderr)
        raise SystemExit(3)  # the status at which gunicorn gives up, rather than forking again
    return _deployment.settings, _deployment.keyring, _deployment.directory


def gunicorn_options(flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """gunicorn asks again on SIGHUP, which is how keys and limits are read anew."""
    global _deployment
    try:
        settings = load_settings(flags or {})
        keyring = Keyring(settings.server)
        if _deployment is None:
            _deployment = Deployment(settings, keyring)
        else:
            _reload(_deployment, settings, keyring)
    except StartupError as error:
        if _deployment is None:
            raise SystemExit(f"Error: {error}") from None
        log.error("The settings were not reloaded. %s", error)
    server = _deployment.settings.server
    configure_logging(server.log_level)
    threads = server.max_open_requests + _SPARE_THREADS
    return {
        "bind": [f"[{server.host}]:{server.port}" if ":" in server.host else f"{server.host}:{server.port}"],
        "workers": server.http_workers or min(max(usable_cores() // 4, 1), 4),
        "worker_class": HttpWorker,
        "threads": threads,
        "worker_connections": 4 * threads,
        "keepalive": 75,  # longer than clients and load balancers keep theirs, so that they close first
        "control_socket_disable": True,
        "loglevel": "debug" if server.log_level == "debug" else "warning",
        "on_starting": _on_starting,
        "when_ready": _when_ready,
        "on_reload": _on_reload,
        "pre_fork": _pre_fork,
        "post_fork": _post_fork,
        "on_exit": _on_exit,
    }


def _reload(deployment: Deployment, settings: Settings, keyring: Keyring) -> None:
    old = deployment.settings
    for host in deployment.hosts:
        launch.check_exposure(host, settings.server, keyring)
    if settings.models != old.models:
        log.warning("The models' settings have changed, and will apply after a restart.")
    deployment.settings = replace(old, server=replace(settings.server, host=old.server.host, port=old.server.port))
    deployment.keyring = keyring


def _on_starting(arbiter: Any) -> None:
    assert _deployment
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until gunicorn sets its own
    try:
        _start(_deployment, arbiter.cfg)
    except (StartupError, KeyboardInterrupt) as error:
        _on_exit(arbiter)
        raise SystemExit(f"Error: {error}" if isinstance(error, StartupError) else 1) from None


def _start(deployment: Deployment, config: Any) -> None:
    settings = deployment.settings
    if config.worker_class is not HttpWorker or config.threads <= settings.server.max_open_requests:
        raise StartupError(
            "This gunicorn worker class or thread count would cut streams and block probes. "
            "Leave out --worker-class and --threads; max_open_requests sets the number of threads."
        )
    if config.uid != os.geteuid():
        raise StartupError("Only HTTP workers would change user, and lose the model. Start gunicorn as that user.")
    addresses = [address for address in config.address if isinstance(address, tuple)]
    deployment.hosts = tuple(host for host, _ in addresses)
    for host, port in addresses:
        launch.check_exposure(host, settings.server, deployment.keyring)
        if not {"GUNICORN_PID", "LISTEN_FDS"} & os.environ.keys():  # the socket is not inherited
            launch.check_port(host, port)
    survey = launch.survey(settings)
    for warning in survey.warnings:
        log.warning("%s", warning)
    directory = deployment.directory = RunDirectory.create(survey.plans)
    deployment.lease = directory.take_lease()
    log.info("Loading %s", ", ".join(dict.fromkeys(plan.name for plan in survey.plans)))
    launch.start_workers(directory)


def _when_ready(arbiter: Any) -> None:
    assert _deployment
    _deployment.master = Master(arbiter, current()[2], lambda: current()[0].server.drain_timeout)
    _deployment.master.take_over()
    for plan in current()[2].plans:
        for note in plan.allocation.notes:
            log.warning("%s: %s", plan.label, note)
    log.info("%s", _greeting(str(arbiter.LISTENERS[0]).replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")))


def _greeting(url: str) -> str:
    _, keyring, directory = current()
    lines, example = [], ""
    for index, plan in enumerate(directory.plans):
        ready = directory.ready(index)
        assert ready
        facts = ready.facts
        lines.append(f"{plan.label} is ready on {plan.summary}.")
        route, fields = _EXAMPLES[facts.task]
        body = shlex.quote(orjson.dumps({"model": plan.name, **fields}).decode())
        key = ' -H "Authorization: Bearer $LASTWORD_API_KEY"' if keyring else ""
        example = example or f"curl {url}/v1/{route}{key} -d {body}"
    return "\n".join([*lines, f"Serving at {url}. Open that in a browser, or try:", f"  {example}"])


def _on_reload(arbiter: Any) -> None:
    # The master would wait this long for the old workers, and meanwhile heed no signal.
    arbiter.cfg.set("graceful_timeout", 0)


def _pre_fork(arbiter: Any, worker: HttpWorker) -> None:
    assert _deployment and _deployment.master
    in_use = {other.metric_files for other in _deployment.master.workers}
    worker.metric_files = metric_files.provide(current()[2].path, in_use)


def _post_fork(arbiter: Any, worker: HttpWorker) -> None:
    metric_files.count_into(worker.metric_files)
    # A worker that is being replaced stays until its last reply has reached its own deadline.
    server = current()[0].server
    worker.stall_timeout = server.stall_timeout
    worker.cfg.set("graceful_timeout", int(server.request_timeout + server.stall_timeout) + EXIT_MARGIN_SECONDS)


def _on_exit(arbiter: Any) -> None:
    """Giving up the lease ends the supervisor and its workers. Its lock says when they are gone."""
    if not (_deployment and _deployment.lease and (directory := _deployment.directory)):
        return
    os.close(_deployment.lease)
    with suppress(FileNotFoundError):  # the supervisor has cleared up
        if not _wait_for_supervisor(directory):
            kill_supervisor(directory)
            _wait_for_supervisor(directory)
    directory.remove()


def _wait_for_supervisor(directory: RunDirectory) -> bool:
    """Whether it ends in time."""
    give_up = time.monotonic() + EXIT_MARGIN_SECONDS
    while directory.take_supervisor_lock() is None:
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True

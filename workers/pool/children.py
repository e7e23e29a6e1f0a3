"""Start our own modules as child processes that take no signal meant for the server, and leave no orphan."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
# Terminals and process managers send these to a whole group, and the master's drain needs the workers alive.
_MASTERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def python_module(
    module: str, *arguments: object, env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start one of our modules, whatever lies in the working directory under the same name."""
    root = str(Path(__file__).parents[2])
    environment = os.environ | (env or {})
    if root not in sys.path[1:]:  # a checkout that is not installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _MASTERS_SIGNALS)  # inherited, so it holds from the first instant
    try:
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def tethered(cores: tuple[int, ...] = ()) -> Callable[[], None]:
    """A `preexec_fn`, so for callers with one thread: the child dies with its parent, and runs only on `cores`."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def tether() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        if cores:
            os.sched_setaffinity(0, cores)

    return tether

"""Threads that a process cannot do without."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger("lastword.server")
_RETRY_SECONDS = 0.1


def repeat(name: str, turn: Callable[[], object], pause: float = 0.0) -> None:
    """Call `turn` for ever on a new thread. Running out of files or threads for a moment must not end it."""

    def run() -> None:
        last_fault = None
        while True:
            try:
                turn()
                last_fault = None
            except Exception as error:
                if type(error) is not last_fault:  # once for each spell of trouble
                    trace = None if isinstance(error, OSError) else error
                    log.error("The %s thread failed, and tries again: %s", name, error, exc_info=trace)
                last_fault = type(error)
                time.sleep(_RETRY_SECONDS)
            if pause:
                time.sleep(pause)

    threading.Thread(target=run, name=name, daemon=True).start()

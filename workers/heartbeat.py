"""Tell the supervisor that a worker is getting on, so that it replaces one that is stuck and never one that is slow."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from workers.llama.context import Context
from workers.pool.queues import HEARTBEAT_SECONDS

_BUSY_SHARE = 0.05  # of one core


class Heartbeat:
    def __init__(self, beat: Callable[[], None], is_on_gpus: bool) -> None:
        self.is_loading = True
        self._beat, self._is_on_gpus = beat, is_on_gpus
        self._has_progressed = False

    def note_progress(self) -> None:
        self._has_progressed = True

    def run(self, engine: threading.Thread) -> None:
        """Until the engine's thread ends."""
        spent = time.process_time()
        while engine.is_alive():
            engine.join(HEARTBEAT_SECONDS)
            spent_before, spent = spent, time.process_time()
            # A GPU that hangs keeps a core spinning, so a busy core is no sign of life in a step that runs there.
            may_compute = self.is_loading or (Context.launching and not self._is_on_gpus)
            if self._has_progressed or (may_compute and spent - spent_before > _BUSY_SHARE * HEARTBEAT_SECONDS):
                self._has_progressed = False
                with suppress(OSError):  # the run directory is gone, and the supervisor is ending
                    self._beat()

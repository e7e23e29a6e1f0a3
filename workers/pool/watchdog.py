"""Tell a process that has frozen from one that is only slow."""


class Watchdog:
    """It counts its owner's ticks, not the clock, so that a pause of the whole server is nobody's fault."""

    def __init__(self, timeout: float, tick_seconds: float) -> None:
        self._most_ticks = timeout / tick_seconds
        self._sign: object = None
        self._silent_ticks = 0

    def has_expired(self, sign_of_life: object) -> bool:
        """Call this once a tick, with something that changes as the process makes progress."""
        self._silent_ticks = self._silent_ticks + 1 if sign_of_life == self._sign else 0
        self._sign = sign_of_life
        if has_expired := self._silent_ticks > self._most_ticks:
            self._silent_ticks = 0
        return has_expired

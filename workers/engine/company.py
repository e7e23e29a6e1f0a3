"""Callers tend to send again as soon as a reply ends, and their prompts cost less together than one by one."""

from workers.engine.costs import StepCosts


class Company:
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._callers = 0
        self._first_left_at = self._until = 0.0

    def is_expected(self, now: float) -> bool:
        return self._callers > 0 and now < self._until

    def note_departure(self, now: float) -> None:
        if not self.is_expected(now):
            self._callers, self._first_left_at = 0, now
        self._callers += 1
        self._wait(now)

    def note_arrival(self, sent_at: float, now: float) -> None:
        if self.is_expected(now) and sent_at > self._first_left_at:
            self._callers -= 1
            self._wait(now)  # those who left together come back one after another

    def _wait(self, now: float) -> None:
        self._until = now + self._costs.seconds(2)  # about what sharing a step saves

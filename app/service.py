"""What all requests of one HTTP process share."""

import logging

from app.connections import most_connections
from app.disconnects import DisconnectWatcher
from app.keys import KeyLimits, Keyring
from app.settings import ServerSettings
from app.slots import Slots
from workers.errors import RequestError
from workers.messages import ModelFacts, QueueBounds
from workers.pool.pool import Pool
from workers.pool.run_directory import RunDirectory

log = logging.getLogger("lastword.server")


class Service:
    def __init__(self, settings: ServerSettings, keyring: Keyring, directory: RunDirectory) -> None:
        self.settings, self.keyring = settings, keyring
        self.pool = Pool(directory, QueueBounds(settings.max_queue_requests, settings.max_queue_tokens))
        self.key_limits = KeyLimits(directory.path)
        fitting = most_connections() * 3 // 4  # the rest are for probes, refusals and callers with a better claim
        if fitting < settings.max_open_requests:
            log.warning("The limit on open files (ulimit -n) lowers max_open_requests to %d.", fitting)
        self.slots = Slots(min(settings.max_open_requests, fitting))
        self.disconnects = DisconnectWatcher()
        # Each name that a request may use, with the model that it means.
        self.models = {name: plan.name for plan in directory.plans for name in (plan.name, *plan.settings.aliases)}
        self.pool.start()

    def facts(self, model: str) -> ModelFacts:
        return next(link.ready.facts for link in self.pool.links if link.plan.name == model and link.ready)

    def model_for_log(self, name: object) -> str:
        """The model that a request means, or else the name that it gave."""
        try:
            return self.resolve_model(name if isinstance(name, str) else None)
        except RequestError:
            return name[:200] if isinstance(name, str) else ""

    def resolve_model(self, name: str | None) -> str:
        served = set(self.models.values())
        if not name and len(served) == 1:
            return served.pop()
        if name and name in self.models:
            return self.models[name]
        listed = f"This server has: {', '.join(self.models)}."
        if not name:
            raise RequestError(f"model: name one. {listed}", "model")
        raise RequestError(f"model: there is no {name[:200]}. {listed}", "model", "model_not_found", 404)

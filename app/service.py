"""What all requests of one HTTP process share."""

import threading

from app.disconnects import DisconnectWatcher
from app.keys import Keyring, Seats
from app.settings import ServerSettings
from workers.errors import RequestError
from workers.messages import ModelFacts, QueueBounds
from workers.pool.pool import Pool
from workers.pool.run_directory import RunDirectory


class Service:
    def __init__(self, settings: ServerSettings, keyring: Keyring, directory: RunDirectory) -> None:
        self.settings, self.keyring = settings, keyring
        self.pool = Pool(directory, QueueBounds(settings.max_queue_requests, settings.max_queue_tokens))
        self.seats = Seats(directory.path)
        self.places = threading.Semaphore(settings.max_open_requests)
        self.disconnects = DisconnectWatcher()
        # Each name that a request may use, with the model that it means.
        self.models = {name: plan.name for plan in directory.plans for name in (plan.name, *plan.settings.aliases)}
        self.pool.start()

    def facts(self, model: str) -> ModelFacts:
        return next(link.ready.facts for link in self.pool.links if link.plan.name == model and link.ready)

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

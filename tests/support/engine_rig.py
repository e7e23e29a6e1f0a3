"""A real engine that a test steps by hand. Its clock and its costs are the test's, so no outcome depends on timing."""

import itertools
from dataclasses import dataclass, field
from functools import cache
from queue import SimpleQueue

import pytest

from workers.engine.costs import Costs
from workers.engine.generation import GenerationEngine
from workers.intake.generation import Preparer
from workers.intake.intake import Intake
from workers.intake.prompts import PromptEncoder
from workers.llama.context import Context
from workers.llama.model import Model
from workers.messages import Cause, Delta, Failed, Generate, Job, Limits, QueueBounds
from workers.model_file import ModelFile
from workers.plan import ModelPlan
from workers.settings import ModelSettings
from workers.sizing.planner import plan_workers

GPU_LIKE = {1: 0.02, 64: 0.03, 512: 0.2}  # seconds by a step's size: further tokens are cheap, so drafts pay
_TICK_SECONDS = 0.02
_HOST_BYTES = 4 << 30


class FixedCosts(Costs):
    def observe(self, tokens, seconds):
        pass


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    cause: Cause | None = None
    place: int | None = None  # in the order of finishing
    last: Delta | None = None


@cache
def _model(path):
    return Model(ModelFile.open(path))


class Rig:
    def __init__(self, path, step_seconds=GPU_LIKE, copy_seconds=0.0, **settings):
        settings = ModelSettings(**{"cache_tokens": 1024} | settings)
        (self.plan,) = plan_workers([ModelPlan("rig", _model(path).file, settings)], [], _HOST_BYTES)
        model, allocation = _model(path), self.plan.allocation
        prompts = PromptEncoder(model, settings)
        intake = Intake(Preparer(prompts, settings, allocation.context_length).prepare, prompts.look_up)
        size = allocation.shape.batch_tokens
        costs = FixedCosts(
            {min(tokens, size): seconds for tokens, seconds in step_seconds.items()}, size, (copy_seconds, 0)
        )
        self.now, self.context = 1000.0, Context(model, allocation.shape)
        self.engine = GenerationEngine(intake, self.context, costs, self.plan, lambda: self.now)
        self.jobs, self._outbox, self._places = [], SimpleQueue(), itertools.count()
        self.tell(QueueBounds(1000, 1 << 20))

    def __del__(self):
        self.context.close()

    @property
    def load(self):
        return self.engine.load()

    def tell(self, command):
        self.engine.intake.receive(command, self._outbox)

    def submit(self, prompts, tokens, caller="", priority=0, max_time=None, waited=0, **fields):
        """Returns the job's choices, which fill as the engine steps."""
        task = Generate(tuple(map(tuple, prompts)), limits=Limits(tokens, ignore_eos=True, max_time=max_time), **fields)
        self.tell(Job(len(self.jobs), task, self.now - waited, self.now + 600, self.now + 6000, caller, priority, True))
        self.engine.add(self.engine.intake.arrivals.get(timeout=30))
        self.jobs.append([Choice() for _ in range(len(prompts) * task.n)])
        return self.jobs[-1]

    def step(self):
        self.now += _TICK_SECONDS
        self.engine.step()
        while not self._outbox.empty():
            for event in self._outbox.get():
                assert not isinstance(event, Failed), event
                if isinstance(event, Delta):
                    choice = self.jobs[event.job_id][event.choice]
                    assert not choice.cause, "an event came after the ending"
                    choice.tokens += event.token_ids
                    choice.logprobs += [entry.logprob for entry in event.logprobs]
                    choice.cached_tokens, choice.last = event.cached_tokens, event
                    if event.ending:
                        choice.cause, choice.place = event.ending.cause, next(self._places)

    def run(self, until=None):
        for _ in range(20_000):
            if until() if until else self.engine.is_idle:
                return
            self.step()
        pytest.fail("the engine makes no progress")

    def ask(self, prompt, tokens, **fields):
        choices = self.submit([prompt], tokens, **fields)
        self.run()
        return choices[0]

    def step_sizes(self, steps):
        sizes = []
        for _ in range(steps):
            before = self.load.decoded_tokens
            self.step()
            sizes.append(self.load.decoded_tokens - before)
        return sizes

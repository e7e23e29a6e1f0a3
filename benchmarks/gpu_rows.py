"""Workloads the size of a GPU's. Each returns a figure for which higher is better, and its docstring gives the unit."""

import json

import jsonschema

from benchmarks.client import in_parallel
from benchmarks.rows import chat, prose

_TASKS = (
    "Write a Python function that {}, with a docstring.|merges two sorted lists|counts the words in a file"
    "|parses a date",
    "Explain {} to a new colleague.|how a hash table works|why the sky is blue|what inflation is|how vaccines work",
    "Write a short email that {}.|declines a meeting|asks a supplier for a quote|thanks a customer for their patience",
    "List the steps to {}.|bake bread|set up a new laptop|plan a week in Rome|repair a bicycle tyre",
)
_OTHER_TASKS = (
    "Tell me about {}.",
    "Write a letter about {}.",
    "Write Python code about {}.",
    "Make a checklist for {}.",
)
_OTHER_TOPICS = (
    "chess gardens volcanoes taxes jazz databases sleep football bridges whales coffee elections passwords trains "
    "cameras painting rivers insurance robots calendars maps running libraries weather"
)


def crowd(client, rng):
    """tokens/s: 64 people chatting, with top_k 40"""
    return client.token_rate([chat(prose(rng, 30), rng.randrange(100, 200)) for _ in range(192)], 64)


def nucleus(client, rng):
    """tokens/s: the same at temperature 1 and top_p 0.95, with no top_k"""
    fields = {"temperature": 1, "top_k": 0, "min_p": 0}
    return client.token_rate([chat(prose(rng, 30), rng.randrange(100, 200)) | fields for _ in range(128)], 64)


def unique(client, rng):
    """requests/s: 32 callers, with prompts of about 1,000 tokens that share nothing"""
    bodies = [chat(prose(rng, rng.randrange(400, 1400)), rng.randrange(60, 140)) for _ in range(96)]
    return len(bodies) / client.timed(bodies, 32)[1]


def tenants(client, rng):
    """requests/s: 48 callers, 6 services with a system prompt of 2,000 tokens each"""
    systems = [prose(rng, 1800) for _ in range(6)]
    bodies = [chat(prose(rng, 40), rng.randrange(20, 60), rng.choice(systems)) for _ in range(288)]
    return len(bodies) / client.timed(bodies, 48)[1]


def agents(client, rng):
    """turns/s: 40 conversations of 4,000 tokens, together larger than the cache, 8 at a time"""
    bodies = [chat(prose(rng, 3600), 32) for _ in range(40)]

    def turn(pair):
        body, note = pair
        body["messages"] += [
            {"role": "assistant", "content": client.ask(body).content},
            {"role": "user", "content": note},
        ]

    seconds = [in_parallel(turn, [(body, prose(rng, 60)) for body in bodies], 8)[1] for _ in range(4)]
    return 3 * len(bodies) / sum(seconds[1:])


def records(client, rng):
    """tokens/s: 32 callers whose schemas leave most of the text free"""
    fields = {name: {"type": "string", "minLength": 200, "maxLength": 240} for name in ("summary", "reply")}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "ticket", "strict": True, "schema": schema}}
    bodies = [chat(prose(rng, 30), 600) | {"response_format": form, "ignore_eos": False} for _ in range(64)]
    replies, seconds = client.timed(bodies, 32)
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), schema)
    return sum(reply.tokens for reply in replies) / seconds


def solo(client, rng):
    """tokens/s: one person's everyday tasks, on a server that has answered others before"""
    topics = _OTHER_TOPICS.split()
    client.timed([chat(rng.choice(_OTHER_TASKS).format(topic), 100) for topic in topics], len(topics))
    forms = [task.split("|") for task in _TASKS]
    asked = [form.format(variant) for form, *variants in forms for variant in rng.sample(variants, 2)]
    return client.token_rate([chat(task, 48) | {"temperature": 0.7 * (i % 2)} for i, task in enumerate(asked)], 1)


ROWS = {row.__name__: row for row in (crowd, nucleus, unique, tenants, agents, records, solo)}

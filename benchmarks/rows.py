"""The workloads. Each returns a figure for which higher is better, and its docstring gives the unit.

They are sized for SmolLM2-135M-Instruct Q8_0 on two cores.
"""

import json
import statistics
import time
from itertools import pairwise
from pydoc_data.topics import topics

import jsonschema

from benchmarks.client import in_parallel

WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05, "ignore_eos": True}
API_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
TICKET = {
    "document_category": {"enum": ["language_reference", "release_announcement", "customer_complaint"]},
    "intended_audience": {"enum": ["beginners", "experienced programmers", "system administrators"]},
    "mentions_exceptions": {"type": "boolean"},
    "needs_human_review": {"type": "boolean"},
    "priority_level": {"type": "integer", "minimum": 1, "maximum": 5},
}


def prose(rng, words):
    start = rng.randrange(len(WORDS) - words)
    return f"Note {rng.randrange(10**6)}. " + " ".join(WORDS[start : start + words])


def chat(user, tokens, system="You are a helpful assistant."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages, "max_tokens": tokens} | SAMPLED


def stories(rng, count, tokens, **fields):
    return [chat(f"Write a story about this: {prose(rng, 20)}", tokens) | fields for _ in range(count)]


def ticket_schema(rng):
    names = rng.sample(sorted(TICKET), len(TICKET))
    properties = {name: TICKET[name] for name in names}
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def on_schedule(client, plan):
    """Send each body after its delay, whatever has become of the others."""

    def send(entry):
        time.sleep(entry[0])
        return client.ask(entry[1])

    return in_parallel(send, plan, len(plan))[0]


def solo(client, rng):
    """tokens/s: one person chatting"""
    return client.token_rate(stories(rng, 4, 96), 1)


def crowd(client, rng):
    """tokens/s: 16 people chatting"""
    return client.token_rate(stories(rng, 24, 48), 16)


def fanout(client, rng):
    """requests/s: 8 questions at once about each new document"""
    seconds = 0.0
    for _ in range(2):
        document = prose(rng, 500)
        seconds += client.timed([chat(f"{document}\n\nDoes it cover this? {prose(rng, 6)}", 12) for _ in range(8)], 8)[
            1
        ]
    return 16 / seconds


def tenants(client, rng):
    """requests/s: 8 callers, 4 services with a long system prompt each"""
    systems = [prose(rng, 350) for _ in range(4)]
    return 32 / client.timed([chat(prose(rng, 12), 12, rng.choice(systems)) for _ in range(32)], 8)[1]


def _converse(client, body, notes):
    for note in notes:
        said = client.ask(body).content
        body["messages"] += [{"role": "assistant", "content": said}, {"role": "user", "content": note}]


def agent(client, rng):
    """turns/s: 4 growing conversations under one system prompt"""
    system = prose(rng, 300)
    scripts = [[prose(rng, 30) for _ in range(5)] for _ in range(4)]
    return 16 / in_parallel(lambda notes: _converse(client, chat(notes[0], 20, system), notes[1:]), scripts, 4)[1]


def extract(client, rng):
    """records/s: 2 callers filling a JSON schema"""
    schema = ticket_schema(rng)
    form = {"type": "json_schema", "json_schema": {"name": "ticket", "strict": True, "schema": schema}}
    options = {"response_format": form, "temperature": 0, "ignore_eos": False}
    replies, seconds = client.timed([chat(f"Classify as JSON: {prose(rng, 25)}", 200) | options for _ in range(10)], 2)
    for reply in replies:
        jsonschema.validate(json.loads(reply.content), schema)
    return 10 / seconds


def rewrite(client, rng):
    """tokens/s: output that mostly repeats the prompt"""
    texts = [prose(rng, 130) for _ in range(3)]
    prompts = [f"Draft:\n{t}\n\nThe same text with its spelling corrected:\n{' '.join(t.split()[:5])}" for t in texts]
    return client.token_rate(
        [{"prompt": p, "max_tokens": 120, "temperature": 0, "ignore_eos": True} for p in prompts], 1
    )


def mixed(client, rng):
    """1/mean seconds: short requests arriving among two long prompts"""
    plan = [(0.0, chat(prose(rng, 1100), 8)), (0.05, chat(prose(rng, 1100), 8))]
    plan += [(0.3 + 0.7 * i, chat(prose(rng, 12), 16)) for i in range(10)]
    return 1 / statistics.mean(reply.seconds for reply in on_schedule(client, plan))


def overhead(client, rng):
    """tokens/s: 16 streams from a near-free model, so that the server is the limit"""
    return client.token_rate([{"prompt": str(rng.random()), "max_tokens": 200} | SAMPLED for _ in range(96)], 16)


def whole(client, rng):
    """tokens/s: 8 callers, not streamed"""
    return client.token_rate(stories(rng, 12, 48), 8, stream=False)


def plain(client, rng):
    """tokens/s: 8 callers at temperature 1, with no top_k"""
    return client.token_rate(stories(rng, 12, 48, **API_DEFAULTS), 8)


def tools(client, rng):
    """calls/s: 2 callers who require a strict call, under Qwen2.5's template"""
    function = {
        "name": "file_ticket",
        "description": "File a ticket.",
        "parameters": ticket_schema(rng),
        "strict": True,
    }
    options = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    options |= {"parallel_tool_calls": False, "temperature": 0, "ignore_eos": False}
    # Unless told not to, a small model spends its budget on prose before the call, where a server lets it.
    bodies = [chat(f"Reply with only a <tool_call> that files this: {prose(rng, 25)}", 160) | options for _ in range(6)]
    replies, seconds = client.timed(bodies, 2)
    return sum(reply.calls for reply in replies) / seconds


def logprobs(client, rng):
    """tokens/s: 4 callers asking for 5 top logprobs"""
    return client.token_rate(stories(rng, 8, 48, logprobs=True, top_logprobs=5), 4)


def choices(client, rng):
    """tokens/s: n=8 on a 200-word prompt"""
    return 2 * 8 * 32 / client.timed([chat(prose(rng, 200), 32) | {"n": 8} for _ in range(2)], 1)[1]


def stops(client, rng):
    """tokens/s: 4 callers with 64 stop strings, which often begin and never end"""
    return client.token_rate(stories(rng, 8, 48, stop=[f" {word} §" for word in rng.sample(WORDS, 64)]), 4)


def history(client, rng):
    """turns/s: 6 more turns of a 200-message conversation that the server has seen"""
    body = chat(prose(rng, 2), 8)
    for _ in range(99):
        body["messages"] += [{"role": role, "content": rng.choice(WORDS)} for role in ("assistant", "user")]
    client.ask(body)
    client.replies.clear()
    return 6 / in_parallel(lambda notes: _converse(client, body, notes), [[prose(rng, 8) for _ in range(6)]], 1)[1]


def long(client, rng):
    """prompt tokens/s: one prompt of 7,000 tokens"""
    tokens = [rng.randrange(1000, 40_000) for _ in range(7000)]
    return 7000 / client.ask({"prompt": tokens, "max_tokens": 4} | SAMPLED).seconds


def throng(client, rng):
    """tokens/s: 64 clients at once"""
    return client.token_rate([chat(prose(rng, 6), 16) for _ in range(64)], 64)


def stutter(client, rng):
    """1/seconds: p99 time between the tokens of 3 streams, as two long prompts arrive"""
    plan = [(0.0, body) for body in stories(rng, 3, 64)] + [(0.5 + i, chat(prose(rng, 600), 4)) for i in range(2)]
    streams = on_schedule(client, plan)[:3]
    waits = [later - earlier for reply in streams for earlier, later in pairwise(reply.arrivals)]
    return 1 / statistics.quantiles(waits, n=100, method="inclusive")[-1]


def large(client, rng):
    """tokens/s: 8 callers at temperature 1, on 0.5B random parameters with 150,000 tokens"""
    bodies = [
        {"prompt": rng.sample(range(300, 150_000), 16), "max_tokens": 24} | SAMPLED | API_DEFAULTS for _ in range(8)
    ]
    return client.token_rate(bodies, 8)


def _post_all(client, path, bodies, clients):
    return in_parallel(lambda body: client.server.post(path, body).json(), bodies, clients)[1]


def embed(client, rng):
    """texts/s: 8 callers embedding one sentence at a time"""
    return 400 / _post_all(client, "/v1/embeddings", [{"input": prose(rng, 15)} for _ in range(400)], 8)


def index(client, rng):
    """texts/s: one caller embedding 32 passages at a time"""
    bodies = [{"input": [prose(rng, rng.randrange(20, 150)) for _ in range(32)]} for _ in range(4)]
    return 128 / _post_all(client, "/v1/embeddings", bodies, 1)


def rerank(client, rng):
    """documents/s: 2 callers reranking 20 passages"""
    bodies = [{"query": prose(rng, 6), "documents": [prose(rng, 60) for _ in range(20)]} for _ in range(8)]
    return 160 / _post_all(client, "/v1/rerank", bodies, 2)


GROUPS = {
    "headline": (solo, crowd, fanout, tenants, agent, extract, rewrite, mixed, overhead),
    "wide": (whole, plain, tools, logprobs, choices, stops, history, long, throng, stutter, large),
    "pooling": (embed, index, rerank),
}
ROWS = {row.__name__: row for rows in GROUPS.values() for row in rows}

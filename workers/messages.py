"""Every message that crosses a queue. Those sent once a step are named tuples, which pickle fastest.

Times are `time.monotonic()`, which all processes of one machine share.
"""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from typing import Any, Literal, NamedTuple

from workers.errors import RequestError

Json = dict[str, Any]

# From the HTTP side to a model worker.


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    named_tool: str | None = None
    template_kwargs: Json = field(default_factory=dict)
    continue_final_message: bool = True
    add_generation_prompt: bool = True


Prompt = Chat | str | tuple[int, ...]


@dataclass(frozen=True)
class Format:
    """What the answer must match. `param` is the request field to blame if that cannot be enforced."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Limits:
    """All that a caller can say about where a reply ends."""

    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    parallel_tool_calls: bool = True
    thinking_budget_tokens: int | None = None
    answer_reserve_tokens: int | None = None
    max_time: float | None = None


@dataclass(frozen=True)
class Generate:
    prompts: tuple[Prompt, ...]
    n: int = 1
    sampling: Sampling = Sampling()
    unset_sampling: frozenset[str] = frozenset()  # the fields that the model's defaults are to fill
    limits: Limits = Limits()
    format: Format | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
    echo: bool = False
    return_token_ids: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    cache_prompt: bool = True
    cache_salt: str = ""

    def with_defaults(self, sampling: Mapping[str, Any]) -> "Generate":
        filled = {name: value for name, value in sampling.items() if name in self.unset_sampling}
        return replace(self, sampling=replace(self.sampling, **filled)) if filled else self


@dataclass(frozen=True)
class Tokenize:
    prompt: Chat | str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Detokenize:
    tokens: tuple[int, ...]


TRAINED_LENGTH = -1  # for `truncate`, which is otherwise a number of tokens, 0 for never, or None for the setting


@dataclass(frozen=True)
class Embed:
    inputs: tuple[str | tuple[int, ...], ...]
    dimensions: int | None = None
    truncate: int | None = None
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Rerank:
    query: str
    documents: tuple[str, ...]
    truncate: int | None = None
    max_tokens_per_doc: int | None = None


Task = Generate | Tokenize | Detokenize | Embed | Rerank


@dataclass(frozen=True)
class Job:
    id: int
    task: Task
    arrived: float
    start_by: float
    deadline: float
    caller: str = ""
    priority: int = 0
    streamed: bool = False  # sets only how often events are sent; the policy never sees it
    body_bytes: int = 0


@dataclass(frozen=True)
class Cancel:
    job_id: int


@dataclass(frozen=True)
class Withdraw:
    """Refuse the job if it has not started, and otherwise let it run."""

    job_id: int


@dataclass(frozen=True)
class QueueBounds:
    requests: int
    prompt_tokens: int


Command = Job | Cancel | Withdraw | QueueBounds

# From a model worker to the HTTP side. Every job ends in a result, an ending for each choice, or Failed.


class Kind(IntEnum):
    TEXT = 0
    REASONING = 1
    CALL = 2  # the text is the tool's name
    ARGUMENTS = 3
    CALL_END = 4


class Part(NamedTuple):
    kind: Kind
    text: str


class Cause(StrEnum):
    END_OF_TURN = "end_of_turn"
    STOP_STRING = "stop_string"
    STOP_TOKEN = "stop_token"
    TOOL_CALL = "tool_call"
    MAX_TOKENS = "max_tokens"
    CONTEXT_WINDOW = "context_window"
    DEADLINE = "deadline"


class Ending(NamedTuple):
    cause: Cause
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None
    check_after: str | None = None  # if set, the reply has still to be checked against its schemas, after this prefill


class Logprob(NamedTuple):
    piece: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[bytes, float], ...] = ()
    is_hidden: bool = False  # a control token, which adds nothing to the text


class PackedLogprobs:
    """As they wait for their reader: pickled, which is far smaller, and opened a run at a time."""

    _RUN = 256

    def __init__(self, entries: list[Logprob]) -> None:
        self._length = len(entries)
        self._runs = [pickle.dumps(entries[at : at + self._RUN]) for at in range(0, len(entries), self._RUN)]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Logprob]:
        for run in self._runs:
            yield from pickle.loads(run)


class Started(NamedTuple):
    job_id: int
    prompt_tokens: int
    prompt_token_ids: tuple[list[int], ...] = ()  # for each prompt, on request
    prepare_seconds: float = 0.0  # rendering, tokenizing and compiling grammars


class Delta(NamedTuple):
    """What one choice has added since its last Delta. The counts and the seconds are running totals."""

    job_id: int
    choice: int
    parts: list[Part]
    token_ids: list[int]
    logprobs: list[Logprob] | PackedLogprobs
    reasoning_tokens: int
    cached_tokens: int
    ending: Ending | None
    prefill_seconds: float = 0.0
    preempted_seconds: float = 0.0


class Tokens(NamedTuple):
    job_id: int
    ids: list[int]
    pieces: list[bytes]


class Vectors(NamedTuple):
    """One row of little-endian float32 for each input: an embedding, or a reranker's scores."""

    job_id: int
    rows: list[bytes]


class Failed(NamedTuple):
    job_id: int
    error: RequestError


Event = Started | Delta | Tokens | Vectors | Failed


class Load(NamedTuple):
    """A worker's state, sent with every batch of events. From `preemptions` on, it counts up from the start."""

    running: int = 0
    waiting: int = 0
    active_cache_tokens: int = 0
    filled_cache_tokens: int = 0
    host_cache_used_bytes: int = 0
    preemptions: int = 0
    restored_tokens: int = 0  # from host memory
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0.0  # inside llama.cpp


@dataclass(frozen=True)
class ModelFacts:
    """What a worker found once its model was loaded."""

    task: Literal["generate", "embed", "rerank"]
    context_length: int
    cache_tokens: int
    threads: int
    dialect: str = ""
    eos_token: str = ""
    sampling: Mapping[str, float] = field(default_factory=dict)  # its defaults, where they are not OpenAI's


@dataclass(frozen=True)
class Ready:
    address: str
    pid: int
    restarts: int
    facts: ModelFacts

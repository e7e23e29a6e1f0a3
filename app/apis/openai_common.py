"""What /v1/chat/completions and /v1/completions share: fields, usage, and the envelope around their choices."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from marshmallow import fields, post_load

from app.apis.errors import openai_error
from app.apis.fields import MAX_CHOICES, Body, Boolean, Integer, JsonObject, Unsupported, ignored
from app.apis.generation import AnswerFormat, GenerationBody, make_format, make_task
from app.assembler import Change, Choice, Wire
from app.json_output import EncodedArray, sse
from workers.errors import RequestError
from workers.messages import Delta, Format, Generate, Json, Logprob, Prompt

_DONE = b"data: [DONE]\n\n"
_LOGPROBS_AT_ONCE = 256


class StreamOptions(Body):
    include_usage = Boolean()
    continuous_usage_stats = Boolean()


class JsonSchema(Body):
    schema = JsonObject()


class ResponseFormat(AnswerFormat):
    """llama-server's clients put the schema beside the type, and OpenAI's put it a level down."""

    json_schema = fields.Nested(JsonSchema, load_default=dict)

    @post_load
    def _as_format(self, data: Json, **_: Any) -> Format | None:
        return make_format(data | data["json_schema"], "response_format")


class OpenAiBody(GenerationBody):
    n = Integer(1, MAX_CHOICES)
    max_tokens, max_completion_tokens, max_output_tokens = Integer(), Integer(), Integer()
    stream_options = fields.Nested(StreamOptions, load_default=dict)
    response_format = fields.Nested(ResponseFormat)
    return_token_ids = Boolean()
    prediction = ignored()
    best_of = Integer(1)
    prompt_logprobs = Unsupported(instead="echo with logprobs on /v1/completions")


def make_openai_task(body: Json, prompts: tuple[Prompt, ...], logprobs: int | None) -> Generate:
    budget_name = next(filter(body.__contains__, ("max_completion_tokens", "max_tokens")), "max_output_tokens")
    if body.get(budget_name) == 0 and not body.get("echo"):
        raise RequestError(f"{budget_name}: must be at least 1, except with echo.", budget_name)
    if body.get("best_of", 1) > body.get("n", 1):
        raise RequestError("best_of: not supported above n.", "best_of")
    answer_format = body.get("response_format")
    return make_task(body | {"logprobs": logprobs}, prompts, max_tokens=body.get(budget_name), format=answer_format)


def token_text(piece: bytes) -> str:
    """OpenAI's spelling for a token that is part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class OpenAiWire(Wire):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Json) -> None:
        self._final_usage = body["stream_options"].get("include_usage", False)
        self._continuous_usage = body["stream_options"].get("continuous_usage_stats", False)
        self._logprobs: dict[int, Json] = {}  # each choice's, until they are written

    @abstractmethod
    def spell_logprobs(self, choice: Choice, entries: list[Logprob], echoed: int) -> dict[str, list[Any]]:
        """The arrays of the `logprobs` object, for a run of tokens whose first `echoed` are the prompt's."""

    def absorb_logprobs(self, choice: Choice, delta: Delta) -> None:
        entries, echoed = iter(delta.logprobs), len(delta.logprobs) - len(delta.token_ids)
        if self.reply.is_streamed and len(delta.logprobs) <= _LOGPROBS_AT_ONCE:  # few, and written at once
            self._logprobs[choice.index] = self.spell_logprobs(choice, list(entries), echoed)
            return
        arrays = self._logprobs.setdefault(choice.index, defaultdict(EncodedArray))
        while run := list(islice(entries, _LOGPROBS_AT_ONCE)):
            for name, items in self.spell_logprobs(choice, run, echoed).items():
                arrays[name].extend(items)
            echoed -= len(run)

    def take_logprobs(self, choice: Choice) -> Json | None:
        if self.reply.task.logprobs is None:
            return None
        return self._logprobs.pop(choice.index, None) or self.spell_logprobs(choice, [], 0)

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunk_choices(self, choice: Choice, changes: list[Change], delta: Delta) -> list[Json]:
        """The choice's part of each chunk for `delta`. The last gets the token ids and the ending."""

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                **self.whole_choice(choice),
                **_ending(choice),
                **self._ids(choice, choice.token_ids),
            }
            for choice in self.reply.choices
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()} | self._only_prompt_ids()

    def frames(self, choice: Choice, changes: list[Change], delta: Delta) -> Iterator[bytes]:
        chunks = self.chunk_choices(choice, changes, delta)
        if self.reply.task.return_token_ids:
            chunks[-1] |= self._ids(choice, delta.token_ids, with_prompt=choice.deltas == 1)
        if delta.ending:
            chunks[-1] |= _ending(choice)
        for chunk in chunks:
            frame = self._envelope(self.chunk_object, [{"index": choice.index, "finish_reason": None, **chunk}])
            if self._continuous_usage:
                frame["usage"] = self._usage()
            if choice.deltas == 1 and chunk is chunks[0]:
                frame |= self._only_prompt_ids()
            yield sse(frame)

    def last_frames(self) -> Iterator[bytes]:
        if self._final_usage:
            yield sse(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        yield _DONE

    def error_frames(self, error: RequestError) -> Iterator[bytes]:
        yield sse(openai_error(error))
        yield _DONE

    def has_more_than_text(self, delta: Delta) -> bool:
        """Whether `delta` needs a chunk even if none of its text can be shown yet."""
        return bool(delta.ending or delta.logprobs or self.reply.task.return_token_ids)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        reply = self.reply
        return {
            "id": self.id_prefix + reply.uid,
            "object": kind,
            "created": reply.created,
            "model": reply.model,
            "choices": choices,
        }

    def _ids(self, choice: Choice, token_ids: list[int], with_prompt: bool = True) -> Json:
        reply = self.reply
        if not reply.task.return_token_ids:
            return {}
        prompt = {"prompt_token_ids": reply.prompt_token_ids[choice.index // reply.task.n]} if with_prompt else {}
        return {"token_ids": token_ids, **prompt}

    def _only_prompt_ids(self) -> Json:
        """vLLM's clients look for a chat's prompt ids beside the choices."""
        ids = self.reply.prompt_token_ids
        return {"prompt_token_ids": ids[0]} if len(ids) == 1 else {}

    def _usage(self) -> Json:
        reply = self.reply
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        }


def _ending(choice: Choice) -> Json:
    assert choice.ending
    cause, finish_reason, stop_reason, _ = choice.ending
    return {"finish_reason": finish_reason, "finish_cause": cause, "stop_reason": stop_reason}

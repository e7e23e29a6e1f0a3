"""POST /v1/completions"""

import codecs
from collections import defaultdict
from itertools import accumulate

from flask import Blueprint, Response

from app.apis.endpoint import post
from app.apis.fields import MAX_PROMPTS, MAX_TOP_LOGPROBS, Boolean, Inputs, Integer, Unsupported
from app.apis.openai_common import OpenAiBody, OpenAiWire, make_openai_task, token_text
from app.assembler import Change, Choice, generate
from workers.errors import RequestError
from workers.messages import Delta, Json, Kind, Logprob

routes = Blueprint("completions", __name__)


class CompletionBody(OpenAiBody):
    prompt = Inputs(required=True)
    echo, add_special_tokens, skip_special_tokens = Boolean(), Boolean(), Boolean()
    logprobs = Integer(0, MAX_TOP_LOGPROBS)
    suffix = Unsupported()


@post(routes, "/v1/completions", schema=CompletionBody())
def completions(body: Json) -> Response:
    """Continue a prompt, given as text or token ids, or each of a list of them."""
    if len(body["prompt"]) * body.get("n", 1) > MAX_PROMPTS:
        raise RequestError(f"n: prompts times n must not be above {MAX_PROMPTS}.", "n")
    task = make_openai_task(body, body["prompt"], body.get("logprobs"))
    return generate(body.get("model"), task, CompletionWire(body), body["stream"])


class _Offsets:
    """Where each token begins in the text of all tokens so far, in characters."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0

    def of(self, logprobs: list[Logprob]) -> list[int]:
        lengths = (len(self._decoder.decode(entry.piece)) for entry in logprobs)
        *offsets, self._length = accumulate(lengths, initial=self._length)
        return offsets


class CompletionWire(OpenAiWire):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.text_of(Kind.TEXT), "logprobs": self._logprobs(choice, choice.logprobs)}

    def chunk_choices(self, choice: Choice, changes: list[Change], delta: Delta) -> list[Json]:
        if not changes and not self.has_more_than_text(delta):
            return []
        return [
            {"text": "".join(change.text for change in changes), "logprobs": self._logprobs(choice, delta.logprobs)}
        ]

    def _logprobs(self, choice: Choice, logprobs: list[Logprob]) -> Json | None:
        if self.reply.task.logprobs is None:
            return None
        return {
            "tokens": [token_text(entry.piece) for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [
                None if value is None else {token_text(other): each for other, each in (*top, (piece, value))}
                for piece, value, top in logprobs
            ],
            "text_offset": self._offsets[choice.index].of(logprobs),
            "bytes": [list(entry.piece) for entry in logprobs],
        }

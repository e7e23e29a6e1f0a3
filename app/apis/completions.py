"""POST /v1/completions"""

import codecs
import re
from collections import defaultdict
from typing import Any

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
    """Where each token begins in the choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0

    def of(self, logprobs: list[Logprob], choice: Choice, echoed: int) -> list[int]:
        """For the next run of tokens, whose first `echoed` are the prompt's."""
        text, offsets = choice.text_of(Kind.TEXT) if echoed > 0 else "", []
        for index, entry in enumerate(logprobs):
            offsets.append(self._length)
            piece = "" if entry.is_hidden and index >= echoed else self._decoder.decode(entry.piece)
            if index >= echoed or text.startswith(piece, self._length):
                self._length += len(piece)
            elif word := piece.lstrip():  # the tokenizer added this token, as it does BOS, or changed its spacing
                found = re.compile(r"\s*" + re.escape(word)).match(text, self._length)
                self._length = found.end() if found else self._length
        return offsets


class CompletionWire(OpenAiWire):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.text_of(Kind.TEXT), "logprobs": self.take_logprobs(choice)}

    def chunk_choices(self, choice: Choice, changes: list[Change], delta: Delta) -> list[Json]:
        if not changes and not self.has_more_than_text(delta):
            return []
        return [{"text": "".join(change.text for change in changes), "logprobs": self.take_logprobs(choice)}]

    def spell_logprobs(self, choice: Choice, entries: list[Logprob], echoed: int) -> dict[str, list[Any]]:
        return {
            "tokens": [token_text(entry.piece) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None if value is None else {token_text(other): each for other, each in (*top, (piece, value))}
                for piece, value, top, _ in entries
            ],
            "text_offset": self._offsets[choice.index].of(entries, choice, echoed),
            "bytes": [list(entry.piece) for entry in entries],
        }

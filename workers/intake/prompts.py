"""Turn what a caller sent into a model's tokens, and back."""

from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError

from workers.errors import RequestError, StartupError
from workers.llama.model import Model
from workers.messages import Chat, Detokenize, Prompt, Tokenize, Tokens
from workers.settings import ModelSettings
from workers.text.derive import find_dialect
from workers.text.jinja import Program
from workers.text.parser import Phase
from workers.text.template import ChatTemplate
from workers.text.vocabulary import TooLong, Vocabulary
from workers.text.watch import IsClosed, never

_MOST_TOKENS_LOOKED_UP = 1 << 20


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    phase: Phase = Phase.ANSWER
    after_marker: bool = False
    prefill: str = ""


class PromptEncoder:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        table = model.token_table()
        source, tool_source = template_sources(model, settings)
        program = compile_template(source, tool_source, table.text(table.bos), table.text(table.eos))
        sources, ends = source + tool_source, list(map(table.text, table.end))
        self.dialect = find_dialect(program.sample, sources, table.special, ends, settings.dialect, settings.reasoning)
        self.vocabulary = Vocabulary(table, model.tokenize, sources + self.dialect.markup)
        self._template = ChatTemplate(program, self.dialect, self.vocabulary) if source else None
        effort = {"reasoning_effort": settings.reasoning_effort} if settings.reasoning_effort else {}
        self._defaults = effort | (settings.chat_template_kwargs or {})

    def encode(
        self, prompt: Prompt, most_tokens: int, add_special_tokens: bool = True, is_closed: IsClosed = never
    ) -> Encoded:
        """Counting goes on well past `most_tokens`, so that a refusal can say by how much the prompt is over."""
        if isinstance(prompt, tuple):
            self.vocabulary.check(prompt, "prompt")
            return Encoded(list(prompt))
        if isinstance(prompt, str):
            return Encoded(self._encode_text(prompt, most_tokens, add_special_tokens))
        if self._template is None:
            message = "messages: this model has no chat template. Use /v1/completions, or set chat_template."
            raise RequestError(message, "messages")
        if sum(bool(message.content.strip()) for message in prompt.messages) > most_tokens:
            raise TooLong(most_tokens)  # each is a token at least, so rendering them would only waste time
        rendered = self._template.render(prompt, self._defaults, is_closed)
        tokens = self._encode_text(rendered.text, most_tokens, add_special_tokens)
        return Encoded(tokens, rendered.phase, rendered.after_marker, rendered.prefill)

    def look_up(self, job_id: int, task: Tokenize | Detokenize, is_closed: IsClosed = never) -> Tokens:
        if isinstance(task, Detokenize):
            self.vocabulary.check(task.tokens, "tokens")
            ids = list(task.tokens)
        else:
            try:
                ids = self.encode(task.prompt, _MOST_TOKENS_LOOKED_UP // 4, task.add_special_tokens, is_closed).tokens
            except TooLong:
                message = f"The text has more than {_MOST_TOKENS_LOOKED_UP} tokens."
                raise RequestError(message, "messages" if isinstance(task.prompt, Chat) else "prompt") from None
        pieces = self.vocabulary.table.pieces
        return Tokens(job_id, ids, [pieces[token] for token in ids])

    def _encode_text(self, text: str, most_tokens: int, add_special_tokens: bool) -> list[int]:
        tokens = self.vocabulary.encode(text, 4 * most_tokens)
        prefix = list(self.vocabulary.table.prefix)
        return prefix + tokens if add_special_tokens and tokens[: len(prefix)] != prefix else tokens


def template_sources(model: Model, settings: ModelSettings) -> tuple[str, str]:
    """The chat template, and any other that is for use with tools."""
    if settings.chat_template:
        return Path(settings.chat_template).read_text("utf-8-sig"), ""
    return model.chat_template(), model.chat_template("tool_use")


def compile_template(source: str, tool_source: str, bos: str = "", eos: str = "") -> Program:
    try:
        return Program(source, tool_source, bos, eos)
    except TemplateError as error:
        raise StartupError(f"The chat template does not compile ({error}). Give one with chat_template.") from None


def too_long(param: str, count: int | str, context_length: int, advice: str = "Shorten the input.") -> RequestError:
    message = f"{param}: the input has {count} tokens, and this model's maximum context length is {context_length}"
    return RequestError(f"{message} tokens. {advice}", param, "context_length_exceeded")

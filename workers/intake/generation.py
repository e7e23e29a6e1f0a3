"""Prepare a generating job: all the work that must not hold up a step, done on another thread."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from workers.errors import RequestError
from workers.intake.intake import JobState
from workers.intake.prompts import PromptEncoder, too_long
from workers.memory.spans import Spans, text_span
from workers.messages import Chat, Generate, Limits, Logprob, Prompt, Sampling
from workers.policy import Lexicon
from workers.sampling.adjustments import Bias, Ids, penalized_ids
from workers.settings import ModelSettings
from workers.text.constraint import Constraint, GrammarCompiler
from workers.text.dialects import CHANNEL_REASONING
from workers.text.grammar import Demand
from workers.text.parser import Expectation, Phase
from workers.text.schemas import Schema
from workers.text.stops import index_stops
from workers.text.vocabulary import TokenTable, TooLong
from workers.text.watch import IsClosed


@dataclass(frozen=True)
class PreparedPrompt:
    """What all choices of one prompt start from."""

    tokens: list[int]
    spans: Spans
    settled_length: int  # to the end of its last finished turn, which a conversation's next prompt will repeat
    penalized_ids: Ids
    expectation: Expectation
    lexicon: Lexicon
    constraint: Constraint | None
    echo: str


@dataclass(eq=False)
class Request:
    state: JobState
    task: Generate
    limits: Limits  # the task's, with the model's defaults filled in
    sampling: Sampling
    bias: Bias
    prompts: list[PreparedPrompt]
    table: TokenTable
    context_length: int
    deadline: float
    scope: Hashable  # only requests of one scope share cached tokens or drafts
    choices_begun: int = 0
    choices_ended: int = 0
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)  # by prompt, as far as they are known

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.task.n

    def is_wanted(self, now: float) -> bool:
        return not self.state.closed and now <= self.deadline


class Preparer:
    def __init__(self, prompts: PromptEncoder, settings: ModelSettings, context_length: int) -> None:
        self._prompts, self._settings, self._context_length = prompts, settings, context_length
        vocabulary, dialect = prompts.vocabulary, prompts.dialect
        table = vocabulary.table

        def shown(markup: str) -> list[bytes]:
            hidden = {token for token in table.control if not table.text(token) or table.text(token) not in markup}
            return [b"" if token in hidden else piece for token, piece in enumerate(table.pieces)]

        def single(marker: str) -> tuple[int, ...]:
            return (vocabulary.markers[marker],) if marker in vocabulary.markers else ()

        # llama.cpp takes some tokens for ends by their names, even where one only closes the reasoning.
        close = tuple(vocabulary.encode(dialect.reasoning.close, continues=True) if dialect.reasoning else ())
        self._raw = Lexicon(shown(""), table.end)
        self._raw_with_special = Lexicon(table.pieces, table.end)
        self._chat = Lexicon(
            pieces=shown(dialect.markup),
            end_tokens=table.end - (set(close) - {table.eos}) | set(single(dialect.calls.end_of_turn)),
            close_reasoning=close,
            reopen_reasoning=tuple(vocabulary.encode(CHANNEL_REASONING)[:1] if dialect.has_channels else ()),
            open_call=single(dialect.calls.opener),
            close_ends_answers=bool(dialect.reasoning and dialect.reasoning.close in dialect.framing.closes),
        )
        self._grammars = GrammarCompiler(vocabulary, self._chat.end_tokens)

    def prepare(self, state: JobState) -> Request:
        job, task, vocabulary = state.job, state.job.task, self._prompts.vocabulary
        if not isinstance(task, Generate):
            raise RequestError("model: this model generates text, and neither embeds nor reranks.", "model")
        vocabulary.check(task.sampling.logit_bias, "logit_bias")
        vocabulary.check(task.limits.stop_token_ids, "stop_token_ids")
        limits = task.limits
        index_stops(limits.stop)
        if limits.thinking_budget_tokens is None:
            limits = replace(limits, thinking_budget_tokens=self._settings.thinking_budget_tokens)
        if limits.answer_reserve_tokens is None:
            limits = replace(limits, answer_reserve_tokens=self._settings.answer_reserve_tokens)
        return Request(
            state,
            task,
            limits,
            task.sampling,
            Bias(task.sampling, vocabulary.table.suppressed),
            prompts=[self._prepare_prompt(task, prompt, lambda: state.closed) for prompt in task.prompts],
            table=vocabulary.table,
            context_length=self._context_length,
            deadline=job.deadline if limits.max_time is None else min(job.deadline, job.arrived + limits.max_time),
            scope=(job.caller, task.cache_salt) if task.cache_prompt else job.id,
        )

    def _prepare_prompt(self, task: Generate, prompt: Prompt, is_closed: IsClosed) -> PreparedPrompt:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        try:
            encoded = self._prompts.encode(prompt, self._context_length, task.add_special_tokens, is_closed)
        except TooLong as over:
            raise too_long(param, f"more than {over.args[0]}", self._context_length) from None
        tokens = encoded.tokens
        if not tokens:
            raise RequestError(f"{param}: the prompt is empty, and this model needs a token to start from.", param)
        if len(tokens) + (task.limits.max_tokens != 0) > self._context_length:
            raise too_long(param, len(tokens), self._context_length)
        ends = self._chat.end_tokens
        settled = next((end for end in range(len(tokens) - 1, 1, -1) if tokens[end - 1] in ends), len(tokens) - 1)
        prepared = partial(
            PreparedPrompt, tokens, Spans([text_span(tokens)]), settled, penalized_ids(task.sampling, tokens)
        )

        if not isinstance(prompt, Chat):
            lexicon = self._raw if task.skip_special_tokens else self._raw_with_special
            constraint = (
                self._grammars.compile(Demand(format=task.format), None, "", is_closed) if task.format else None
            )
            echo = (
                prompt
                if isinstance(prompt, str)
                else b"".join(lexicon.pieces[t] for t in tokens).decode(errors="replace")
            )
            return prepared(Expectation(), lexicon, constraint, echo if task.echo else "")

        dialect = self._prompts.dialect
        tools = tuple(t for t in prompt.tools if prompt.tool_choice != "none" and prompt.named_tool in (None, t.name))
        required = prompt.tool_choice == "required"
        enforced = bool(task.format or required or any(t.strict or dialect.name == "generic" for t in tools))
        several_calls = task.limits.parallel_tool_calls and not prompt.named_tool
        demand = Demand(encoded.phase, task.format, tools, required, several_calls, bool(encoded.prefill))
        expectation = Expectation(
            dialect,
            encoded.phase,
            encoded.after_marker,
            tools={tool.name: Schema(tool.parameters).warmed() for tool in tools},
            enforced=enforced,
            call_required=required,
            has_format=bool(task.format),
            prefill=encoded.prefill,
            skips_space=self._prompts.vocabulary.adds_space and encoded.phase is Phase.OPENING and not task.format,
        )
        constraint = self._grammars.compile(demand, dialect, encoded.prefill, is_closed) if enforced else None
        return prepared(expectation, self._chat, constraint, "")

"""Run replies through the real template, grammar, sampler, policy and parser, with made-up logits for a model."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from tests.support.harness import Reply
from tests.support.parsing import ENDS, real, tokens_of
from tests.support.peers import real_template
from tests.support.puppet import Family
from workers.engine.sequence import Sequence
from workers.intake.generation import Preparer
from workers.intake.intake import JobState
from workers.intake.prompts import PromptEncoder
from workers.llama.model import Model
from workers.messages import Chat, Generate, Job, Kind, Limits, Message, Sampling
from workers.model_file import ModelFile
from workers.settings import ModelSettings
from workers.text.dialects import TELLTALE

ASK = Message("user", "Go.")
_CONTEXT = 1 << 17
_CLOSERS = frozenset(b'"]})<>')
TEMPLATES = {
    "hermes": "Qwen-Qwen3-0.6B",
    "qwen-xml": "Qwen3.5-4B",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "glm": "GLM-4.6",
    "glm-4.7": "GLM-4.7-Flash",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral-small-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistral-nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "deepseek-r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-v3.1": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-v3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4",
    "kimi-k2": "Kimi-K2-Thinking",
    "cohere": "Cohere2MoE",
    "command-r-plus": "CohereForAI-c4ai-command-r-plus-tool_use",
    "apertus": "Apertus-8B-Instruct",
    "seed": "ByteDance-Seed-OSS",
    "kimi-k3": "Kimi-K3",
    "lfm": "LFM2.5-8B-A1B",
    "minimax-m3": "MiniMax-M3",
    "minicpm": "openbmb-MiniCPM5-1B",
    "functionary": "meetkai-functionary-medium-v3.2",
    "muse": "muse-glimmer",
    "inkling": "thinkingmachines-Inkling",
    "solar": "upstage-Solar-Open-100B",
    "generic": "microsoft-Phi-3.5-mini-instruct",
}
MARKER = re.compile(
    r"""<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:(?:seed:|mm:)?(?:think|tool_call)|arg_key|arg_value)>"""
)


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def asking_for(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}}


def family_of(name, kind):
    """A real template, with its markers as `control` tokens, as `user-defined` tokens or as `plain` text."""
    template = real_template(TEMPLATES[name])
    markup = real(TEMPLATES[name]).dialect.markup
    ends = ENDS.findall(template)[:1] or ["<eot>"]
    markers = sorted({*MARKER.findall(markup + template), *filter(TELLTALE.search, tokens_of(markup))} - {*ends})
    return Family(template, [*ends, *markers * (kind == "control")], markers * (kind == "user-defined"))


@dataclass
class Rig:
    path: str
    settings: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self):
        self.prompts = PromptEncoder(Model(ModelFile.open(self.path), vocabulary_only=True), self.settings)
        self.vocabulary, self.dialect = self.prompts.vocabulary, self.prompts.dialect
        self._preparer = Preparer(self.prompts, self.settings, _CONTEXT)
        table, markup = self.vocabulary.table, self.dialect.markup.encode()
        self._ids = {piece: token for token, piece in enumerate(table.pieces)}
        # The walk leans to tokens that end a value or could be taken for markup, so that it is short and awkward.
        self._leaning = np.array(
            [5 * (piece in markup and b"," not in piece) + 4 * bool(_CLOSERS & set(piece)) for piece in table.pieces]
        )
        self._leaning[[*self.vocabulary.markers.values(), *table.end]] = 0
        self._leaning = self._leaning.astype(np.float32)
        favoured = [token for text, token in self.vocabulary.markers.items() if text.encode() in markup]
        self._leaning[[*favoured, *table.end]] = math.log(np.exp(self._leaning).sum() / 12)

    def prepare(self, format=None, limits=None, prompt=None, **chat):
        task = Generate((prompt or Chat((ASK,), **chat),), format=format, limits=limits or Limits(max_tokens=1000))
        return self._preparer.prepare(JobState(Job(0, task, 0, math.inf, math.inf), None))

    def walk(self, request, seed, script=""):
        """One reply, which follows `script` for as long as it may and is random otherwise."""
        request.choices_begun = 0
        request.sampling = Sampling(seed=seed)
        sequence, pieces = Sequence(request), self.vocabulary.table.pieces
        while not sequence.is_done:
            logits = self._leaning.copy()
            said = b"".join(pieces[token] for token in sequence.tokens[sequence.prompt_length :])
            if script.encode().startswith(said) and (rest := script.encode()[len(said) :]):
                for size in range(1, min(len(rest), 48) + 1):
                    if rest[:size] in self._ids:
                        logits[self._ids[rest[:size]]] = 1000 + 100 * size
            sequence.advance(logits)
        return self._reply(sequence.take_delta(0))

    def _reply(self, delta):
        reply = Reply(finish=delta.ending.finish_reason, token_ids=delta.token_ids)
        for kind, text in delta.parts:
            if kind is Kind.TEXT:
                reply.content += text
            elif kind is Kind.REASONING:
                reply.reasoning += text
            elif kind is Kind.CALL:
                reply.calls.append((text, ""))
            elif kind is Kind.ARGUMENTS:
                reply.calls[-1] = (reply.calls[-1][0], reply.calls[-1][1] + text)
        return reply

    def text(self, reply):
        return b"".join(self.vocabulary.table.pieces[token] for token in reply.token_ids).decode(errors="replace")

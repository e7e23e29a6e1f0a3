"""Families that have no preset, through llama.cpp and over HTTP. Each puppet says what its own template renders."""

import json
from dataclasses import replace

import pytest

from tests.support.grammar_rig import TEMPLATES, family_of
from tests.support.harness import serving
from tests.support.parsing import real, said, shown
from tests.support.puppet import Script, write_puppet
from tests.support.scripts import TOOLS
from workers.messages import Chat, Message, Tool, ToolCall
from workers.text.presets import CALLS

ARGUMENTS = {"days": 3, "city": "Oslo"}


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in CALLS or name == "lfm"])
def test_reasoning_answers_and_calls_are_read_with_and_without_a_grammar(name, tmp_path):
    template, family = real(TEMPLATES[name]), family_of(name, "control")
    tools = (Tool(**TOOLS[0]["function"]),)
    answer = Message("assistant", "Quite so.", "Ponder it")
    call = replace(answer, content="", tool_calls=(ToolCall("a", "weather", json.dumps(ARGUMENTS)),))
    says = {cue: said(template, turn, tools)[0] for cue, turn in {"cueanswer": answer, "cuecall": call}.items()}
    switch = {"enable_thinking": True}
    prompt = shown(template, Chat((Message("user", "Go."),), tools, template_kwargs=switch)).rpartition("Go.")[2]
    lead = b"".join(family.split(f" now.{prompt}")[-8:]).decode()
    write_puppet(
        tmp_path / "m.gguf", family, [Script(cue, lead, text + family.control[0]) for cue, text in says.items()]
    )

    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with serving(tmp_path / "m.gguf", "--threads", 1, "--http-workers", 1) as server:

        def ask(cue, **fields):
            messages = [{"role": "user", "content": f"Say {cue} now."}]
            reply = server.both({"messages": messages, "max_tokens": 200, "chat_template_kwargs": switch} | fields)
            assert reply.reasoning == "Ponder it" * ("Ponder" in says[cue])
            return reply.content, reply.parsed_calls, reply.finish

        for fields in ({}, {"tools": TOOLS[:1]}, {"tools": strict}):
            assert ask("cueanswer", **fields) == ("Quite so.", [], "stop"), fields
        for fields in ({"tools": TOOLS[:1]}, {"tools": strict}, {"tools": strict, "tool_choice": "required"}):
            assert ask("cuecall", **fields) == ("", [("weather", ARGUMENTS)], "tool_calls"), fields

"""Conversations as clients send them, and the prompts that they become."""

import pytest

from tests.support.harness import Refused
from tests.support.parsing import real, shown, template_of
from tests.support.scripts import COUNT, NO_THOUGHT, THOUGHT, TURN, chat
from workers.messages import Chat, Message, Tool, ToolCall
from workers.text.parser import Phase

ASK = Message("user", "Question?")
QWEN3, QWEN35, GEMMA4 = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"


def prompt_of(server, *messages, **fields):
    tokens = server.post("/tokenize", {"messages": messages} | fields).json()["tokens"]
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def ending(name, *messages, **options):
    return shown(real(name), Chat((ASK, *messages), **options)).rpartition(ASK.content)[2]


def test_roles_parts_and_missing_content(puppet):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    prompt = prompt_of(
        puppet,
        {"role": "developer", "content": "first"},
        {"role": "system", "content": "second"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
        {"role": "assistant", "reasoning": "hm"},
        {"role": "user", "content": "last"},
    )
    turns = ["system\nfirst", "system\nsecond", "user\none\ntwo", "assistant\n"]
    turns += ["assistant\n<think>\nhm\n</think>\n\n", "user\nlast"]
    assert prompt == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + TURN


@pytest.mark.parametrize(
    ("sent", "rendered"),
    [
        ("", "{}"),
        ('{"a":1}', '{"a": 1}'),
        ('{"a": "cu', '{"arguments": "{\\"a\\": \\"cu"}'),
        ("[]", '{"arguments": "[]"}'),
    ],
)
def test_any_arguments_in_history_become_an_object(puppet, sent, rendered):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": sent}}
    prompt = prompt_of(puppet, {"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]})
    assert f'{{"name": "clock", "arguments": {rendered}}}\n' in prompt


@pytest.mark.parametrize(
    ("final", "reasoning", "content"),
    [
        ({"content": "One two"}, "", COUNT.removeprefix("One two")),
        ({"reasoning_content": "They want"}, THOUGHT.removeprefix("They want"), COUNT),
        ({"content": "<think>\nThey want"}, THOUGHT.removeprefix("They want"), COUNT),
        ({"content": "<think>\n"}, THOUGHT, COUNT),
        ({"content": NO_THOUGHT}, "", COUNT),
    ],
)
def test_a_final_assistant_message_is_continued(puppet, final, reasoning, content):
    body = chat("cuethink")
    body["messages"].append({"role": "assistant"} | final)
    puppet.both(body, reasoning=reasoning, content=content, finish="stop")


def test_continued_text_is_trimmed_only_where_the_template_trims():
    final = Message("assistant", "It is ")
    assert ending("Qwen-Qwen2.5-7B-Instruct", final).endswith(f"{TURN}It is ")
    assert ending("meta-llama-Llama-3.1-8B-Instruct", final).endswith("\n\nIt is")


def test_continued_reasoning_opens_one_block_where_thinking_is_off_by_default():
    assert ending(GEMMA4, Message("assistant", reasoning="Hm")) == "<turn|>\n<|turn>model\n<|channel>thought\nHm"


def test_system_messages_merge_or_join_the_user_as_the_template_needs():
    messages = (Message("system", "A"), ASK, Message("system", "B"), Message("user", "Well?"))
    assert shown(real(QWEN35), Chat(messages)).startswith(
        "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nQuestion?\n\nSystem message: B<|im_end|>"
    )
    assert "<start_of_turn>user\nA\n\nQuestion?\n\nSystem message: B\n\nWell?<end" in shown(
        real("google-gemma-2-2b-it"), Chat(messages)
    )


def test_calls_that_share_an_id_keep_their_own_results():
    calls = Message("assistant", tool_calls=(ToolCall("x", "first", "{}"), ToolCall("x", "second", "{}")))
    results = [Message("tool", text, tool_call_id="x") for text in ("R1", "R2")]
    assert ending(GEMMA4, calls, *results).endswith(
        'response:first{value:<|"|>R1<|"|>}<tool_response|><|tool_response>response:second{value:<|"|>R2<|"|>}'
        "<tool_response|>"
    )


@pytest.mark.parametrize(
    ("name", "variables", "defaults", "phase"),
    [
        (QWEN3, {}, {}, Phase.OPENING),
        (QWEN3, {"reasoning_effort": "none"}, {}, Phase.ANSWER),
        (QWEN35, {}, {}, Phase.REASONING),
        (QWEN35, {}, {"enable_thinking": False}, Phase.ANSWER),
        (QWEN35, {"reasoning_effort": "low"}, {"enable_thinking": False}, Phase.REASONING),
        (QWEN35, {"reasoning_effort": "low", "enable_thinking": False}, {}, Phase.ANSWER),
        (GEMMA4, {}, {}, Phase.ANSWER),
        (GEMMA4, {"thinking": True}, {}, Phase.OPENING),
        ("deepseek-ai-DeepSeek-V3.1", {"enable_thinking": True}, {}, Phase.REASONING),
    ],
)
def test_the_prompt_says_where_the_reply_starts(name, variables, defaults, phase):
    assert real(name).render(Chat((ASK,), template_kwargs=variables), defaults).phase is phase


def test_reasoning_effort_reaches_the_template(puppet):
    assert prompt_of(puppet, {"role": "user", "content": "Hi"}, reasoning_effort="none").endswith(TURN + NO_THOUGHT)
    asked = Chat((ASK,), template_kwargs={"reasoning_effort": "high"})
    assert "Reasoning: high\n" in shown(real("openai-gpt-oss-120b"), asked)


def test_template_variables_cannot_replace_the_messages(puppet):
    with pytest.raises(Refused) as refusal:
        puppet.ask(chat("cueplain", chat_template_kwargs={"messages": []}))
    assert (refusal.value.status, refusal.value.error["param"]) == (400, "chat_template_kwargs")


def test_a_named_dialect_is_taught_to_a_template_that_knows_no_tools():
    template = template_of("{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}", "qwen-xml")
    call = Message("assistant", tool_calls=(ToolCall("a", "weather", '{"days": 3}'),))
    prompt = shown(template, Chat((ASK, call, Message("tool", "Mild", tool_call_id="a")), (Tool("weather"),)))
    assert "<function=tool_name>\n<parameter=argument>\nvalue\n</parameter>\n</function>" in prompt
    assert "assistant: <tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n</function>" in prompt

"""The puppets that most tests share, and what each says on which cue."""

from tests.support.puppet import Family, Script

END, TURN = "<|im_end|>", "<|im_start|>assistant\n"
CONTROL = [END, "<|im_start|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>
{{ turn.reasoning_content }}
</think>

{% endif %}
{%- if turn.role == "tool" %}<tool_response>{{ turn.content }}</tool_response>{% else %}{{ turn.content }}{% endif %}
{%- for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif open_reasoning %}<think>
{% endif %}{% endif %}"""

CHATML = Family(_TEMPLATE, CONTROL, MARKERS)
OPENED = {"chat_template_kwargs": {"open_reasoning": True}}  # the template, not the model, opens the reasoning

NO_THOUGHT = "<think>\n\n</think>\n\n"
COUNT = "One two three four five six seven eight nine ten."
THOUGHT = "They want numbers, so I count up to three and then halt"
LOOP = " round and about we go"
SAYS = {
    "cueplain": NO_THOUGHT + COUNT + END,
    "cuethink": f"<think>\n{THOUGHT}\n</think>\n\n{COUNT}{END}",
    "cuedirect": COUNT + END,
    "cueunclosed": f"<think>\n{THOUGHT}{END}",
    "cueutf": NO_THOUGHT + "Tea: 茶 🍵 déjà vu" + END,
    "cuequote": NO_THOUGHT + "Models write <think> first and </think> later." + END,
    "cuecalls": '<think>\nLook it up\n</think>\n\nChecking.\n<tool_call>\n{"name": "weather", "arguments": '
    '{"city": "Oslo", "days": 3}}\n</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' + END,
    "cuecall": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>' + END,
    "cuejson": '<think>\nFill the form\n</think>\n\n{"city": "Oslo", "days": 3}' + END,
    "cuemarkup": "<img src=x onerror=alert(1)><script>alert(2)</script>" + END,
}
RAW = {"cueraw": " " + COUNT + END, "cuebytes": " 茶🍵é" + END}
SCRIPTS = [
    *(Script(cue, TURN, text) for cue, text in SAYS.items()),
    *(Script(cue, f" {cue}", text) for cue, text in RAW.items()),
    Script("cueloop", " cueloop", LOOP, loop=True),  # a completion that never ends
    Script("cueramble", TURN, LOOP, loop=True),  # a chat reply that never ends
]


def tool(name, **types):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    function = {"name": name, "description": name, "parameters": schema | {"required": list(types)}}
    return {"type": "function", "function": function}


TOOLS = [tool("weather", city="string", days="integer"), tool("clock"), tool("write", text="string")]


def chat(cue, **fields):
    return {"messages": [{"role": "user", "content": f"Say {cue}"}], "max_tokens": 200} | fields


def raw(cue, **fields):
    return {"prompt": f"Say {cue}", "max_tokens": 200} | fields


def size(text):
    """How many tokens the puppet takes to say `text`."""
    return len(CHATML.split(text))

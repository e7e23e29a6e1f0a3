"""The dialects and reasoning markers that settings can name. A template that shows its own needs none of them."""

from dataclasses import replace

from workers.text.dialects import CHANNELS, Calls, Reasoning

REASONING = {
    "gpt-oss": CHANNELS,
    "gemma4": Reasoning("<|channel>thought", "<channel|>"),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "seed": Reasoning("<seed:think>", "</seed:think>"),
    "apertus": Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": Reasoning("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    "think": Reasoning("<think>", "</think>"),
}

_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES = Calls("<tool_call>", "\n" + _JSON_HEAD, "}\n</tool_call>", "\n<tool_call>")
_GLM = Calls(
    "<tool_call>",
    "NAME",
    "</tool_call>",
    "<tool_call>",
    member="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    end_of_turn="<|observation|>",
)
_MISTRAL_HEADS = ("NAME[ARGS]", "NAME[CALL_ID]ID[ARGS]", "NAME")
_MISTRAL = Calls("[TOOL_CALLS]", "NAME[ARGS]", between="[TOOL_CALLS]", stray_heads=_MISTRAL_HEADS, id_form="DIGEST")
_DEEPSEEK = Calls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    between="",
    closer="<｜tool▁calls▁end｜>",
)
_DSML = Calls(
    "<｜DSML｜function_calls>",
    '\n<｜DSML｜invoke name="NAME">\n',
    "</｜DSML｜invoke>",
    between="",
    closer="\n</｜DSML｜function_calls>",
    member='<｜DSML｜parameter name="KEY" string="IS_STRING">VALUE</｜DSML｜parameter>\n',
)

CALLS = {
    "gpt-oss": Calls(
        "<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>", end_of_turn="<|call|>"
    ),
    "gemma4": Calls(
        "<|tool_call>",
        "call:NAME",
        "<tool_call|>",
        "<|tool_call>",
        separator=",",
        quote='<|"|>',
        end_of_turn="<|tool_response>",
    ),
    "qwen-xml": replace(
        _HERMES,
        head="\n<function=NAME>\n",
        member="<parameter=KEY>\nVALUE\n</parameter>\n",
        tail="</function>\n</tool_call>",
    ),
    "glm": replace(
        _GLM, head="NAME\n", between="\n<tool_call>", member="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"
    ),
    "glm-4.7": _GLM,
    "hermes": _HERMES,
    "mistral-small-3.2": replace(_MISTRAL, head=_MISTRAL_HEADS[1]),
    "mistral": _MISTRAL,
    "mistral-nemo": replace(_MISTRAL, lead="[", head=_JSON_HEAD, tail="}", between=", ", closer="]"),
    "deepseek-v3.2": _DSML,
    "deepseek-v4": replace(_DSML, opener="<｜DSML｜tool_calls>", closer="\n</｜DSML｜tool_calls>"),
    "deepseek-r1": replace(
        _DEEPSEEK,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "kimi-k2": Calls(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        between="",
        closer="<|tool_calls_section_end|>",
        stray_heads=("<|tool_call_begin|>NAME:ID<|tool_call_argument_begin|>",),
        id_form="functions.NAME:ID",
    ),
    "llama3": Calls(
        "<|python_tag|>",
        '{"name": "NAME", "parameters": ',
        "}",
        stray_heads=("<function=NAME>",),
        opener_written=False,
        end_of_turn="<|eom_id|>",
    ),
    "lfm": Calls(
        "<|tool_call_start|>", "NAME(", ")", ", ", "[", "]<|tool_call_end|>", "KEY=VALUE", ", ", is_python=True
    ),
    "granite": Calls("<|tool_call|>", _JSON_HEAD, "}", ", ", "[", "]"),
    "generic": _HERMES,
}

# Their templates list tools and leave the calls to the model, so only the opener tells the family.
KNOWN_BY_OPENER = ("lfm", "granite")

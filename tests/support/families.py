"""A puppet for each model family: its real template, its marker tokens with their types, and a turn in its syntax."""

from dataclasses import dataclass

from tests.support.peers import real_template
from tests.support.puppet import Family, Script

THOUGHT, TEXT = "Well so one so", "Checking."
CALLS = [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]
_ARGUMENTS = '{"city": "Oslo", "days": 3}'


@dataclass(frozen=True)
class Member:
    template: str
    control: str  # these two are lists, split at spaces; the first control token ends a turn
    user_defined: str
    lead: str  # how a prompt ends, with CUE for the user's last word
    thinking: str  # what it says before its answer, if it reasons
    calling: str  # the text and the calls
    history: str  # how the prompt ends once that turn and its results, R1 and R2, are sent back
    answer: str = TEXT
    end_of_calls: str = ""
    bos: str | None = None

    @property
    def family(self):
        return Family(real_template(self.template), self.control.split(), self.user_defined.split(), self.bos)

    @property
    def scripts(self):
        end = self.control.split()[0]
        says = {"cuecalls": self.calling + (self.end_of_calls or end), "cueanswer": self.answer + end}
        return [Script(cue, self.lead.replace("CUE", cue), self.thinking + text) for cue, text in says.items()]


_QWEN = "<|im_end|> <|im_start|>", "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_QWEN_TURN = "<|im_start|>assistant\n"
_QWEN_RESULTS = (
    "<|im_end|>\n<|im_start|>user\n<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2\n</tool_response>"
)
_QWEN_THINKING = f"{THOUGHT}\n</think>\n\n"
_HERMES = (
    f'{TEXT}\n<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
_XML = (
    f"{TEXT}\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
)
_GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|><|tool_call>call:clock{}<tool_call|>'
_OSS_TURN = "<|end|><|start|>assistant"
_LLAMA_TURN = "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
_LLAMA_RESULT = "<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n"
_LLAMA = f'{{"name": "weather", "parameters": {_ARGUMENTS}}}'
_MISTRAL = (
    "</s> <s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] "
    "[ARGS] [CALL_ID] [TOOL_RESULTS] [TOOL_CONTENT] [/TOOL_RESULTS]"
)
_MINISTRAL = f"{TEXT}[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}"
_ID1, _ID2 = "5feceb66f", "6b86b273f"
_SMALL = f"[TOOL_CALLS]weather[CALL_ID]{_ID1}[ARGS]{_ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]{_ID2}[ARGS]{{}}"
_NEMO = (
    f'[TOOL_CALLS][{{"name": "weather", "arguments": {_ARGUMENTS}, "id": "{_ID1}"}}, '
    f'{{"name": "clock", "arguments": {{}}, "id": "{_ID2}"}}]'
)
_GLM = (
    "<|user|> <|assistant|> <|system|> <|observation|> [gMASK] <sop>",
    f"{_QWEN[1]} <arg_key> </arg_key> <arg_value> </arg_value>",
)
_GLM_46 = (
    f"{TEXT}\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>"
)
_GLM_47 = _GLM_46.replace("\n", "")
_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_CALLS, _CALL, _SEP, _END, _ENDS, _OUT, _OUT_END = _DEEPSEEK_TOOLS = [
    f"<｜tool▁{name}｜>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end", "output▁begin", "output▁end")
]
_DEEPSEEK = " ".join([_EOS, _BOS, "<｜User｜> <｜Assistant｜>", *_DEEPSEEK_TOOLS]), "<think> </think> ｜DSML｜"
_R1 = (
    f"{TEXT}\n{_CALLS}{_CALL}function{_SEP}weather\n```json\n{_ARGUMENTS}\n```{_END}\n"
    f"{_CALL}function{_SEP}clock\n```json\n{{}}\n```{_END}{_ENDS}"
)
_V31 = f"{TEXT}{_CALLS}{_CALL}weather{_SEP}{_ARGUMENTS}{_END}{_CALL}clock{_SEP}{{}}{_END}{_ENDS}"
_DSML = (
    f'{TEXT}\n\n<@function_calls>\n<@invoke name="weather">\n<@parameter name="city" string="true">Oslo</@parameter>\n'
    '<@parameter name="days" string="false">3</@parameter>\n</@invoke>\n<@invoke name="clock">\n</@invoke>\n'
    "</@function_calls>"
).replace("@", "｜DSML｜")
_KIMI_TURN = "<|im_assistant|>assistant<|im_middle|>"
_KIMI = (
    f"{TEXT}<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_ARGUMENTS}"
    "<|tool_call_end|><|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>"
)

MEMBERS = {
    "qwen2.5": Member(
        "Qwen-Qwen2.5-7B-Instruct", *_QWEN, _QWEN_TURN, "", _HERMES, f"{_HERMES}{_QWEN_RESULTS}<|im_end|>\n{_QWEN_TURN}"
    ),
    "qwen3": Member(
        "Qwen-Qwen3-0.6B",
        *_QWEN,
        _QWEN_TURN,
        f"<think>\n{_QWEN_THINKING}",
        _HERMES,
        f"<think>\n{_QWEN_THINKING}{_HERMES}{_QWEN_RESULTS}<|im_end|>\n{_QWEN_TURN}",
    ),
    "qwen3-coder": Member(
        "Qwen3-Coder", *_QWEN, _QWEN_TURN, "", _XML, f"{_XML}{_QWEN_RESULTS}\n<|im_end|>\n{_QWEN_TURN}"
    ),
    "qwen3.5": Member(
        "Qwen3.5-4B",
        *_QWEN,
        f"{_QWEN_TURN}<think>\n",
        _QWEN_THINKING,
        _XML,
        f"<think>\n{_QWEN_THINKING}{_XML}{_QWEN_RESULTS}<|im_end|>\n{_QWEN_TURN}<think>\n",
    ),
    "gemma4": Member(
        "google-gemma-4-31B-it",
        "<turn|> <|turn> <bos> <|think|> <|tool> <tool|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
        "<|turn>model\n",
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        TEXT + _GEMMA,
        f"<|channel>thought\n{THOUGHT}\n\n{TEXT}\n<channel|>{_GEMMA}"
        '<|tool_response>response:weather{value:<|"|>R1<|"|>}<tool_response|>'
        '<|tool_response>response:clock{value:<|"|>R2<|"|>}<tool_response|>',
        end_of_calls="<|tool_response>",
        bos="<bos>",
    ),
    "gpt-oss": Member(
        "openai-gpt-oss-120b",
        "<|return|> <|call|> <|end|> <|start|> <|channel|> <|message|> <|constrain|>",
        "",
        f" CUE{_OSS_TURN}",
        f"<|channel|>analysis<|message|>{THOUGHT}{_OSS_TURN}",
        f"<|channel|>commentary<|message|>{TEXT}{_OSS_TURN}"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}",
        f"<|channel|>analysis<|message|>{THOUGHT}\n\n{TEXT}{_OSS_TURN}"
        f" to=functions.weather<|channel|>commentary json<|message|>{_ARGUMENTS}<|call|>"
        f'<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"R1"{_OSS_TURN}'
        " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>"
        f'<|start|>functions.clock to=assistant<|channel|>commentary<|message|>"R2"{_OSS_TURN}',
        answer=f"<|channel|>final<|message|>{TEXT}",
        end_of_calls="<|call|>",
    ),
    "llama3": Member(
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|eot_id|> <|eom_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
        _LLAMA_TURN,
        "",
        f"{TEXT}<|python_tag|>{_LLAMA}",
        f'{_LLAMA}{_LLAMA_RESULT}"R1"{_LLAMA_TURN}'
        f'{{"name": "clock", "parameters": {{}}}}{_LLAMA_RESULT}"R2"{_LLAMA_TURN}',
        end_of_calls="<|eom_id|>",
        bos="<|begin_of_text|>",
    ),
    "ministral": Member(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"{_MISTRAL} [THINK] [/THINK]",
        "",
        "[/INST]",
        f"[THINK]{THOUGHT}[/THINK]",
        _MINISTRAL,
        f"[THINK]{THOUGHT}[/THINK]{_MINISTRAL}</s>[TOOL_RESULTS]R1[/TOOL_RESULTS][TOOL_RESULTS]R2[/TOOL_RESULTS]",
        bos="<s>",
    ),
    "mistral-small-3.2": Member(
        "Mistral-Small-3.2-24B-Instruct-2506",
        _MISTRAL,
        "",
        "[/INST]",
        "",
        TEXT + _SMALL,
        f"{_SMALL}</s>[TOOL_RESULTS]{_ID1}[TOOL_CONTENT]R1[/TOOL_RESULTS]"
        f"[TOOL_RESULTS]{_ID2}[TOOL_CONTENT]R2[/TOOL_RESULTS]",
        bos="<s>",
    ),
    "mistral-nemo": Member(
        "mistralai-Mistral-Nemo-Instruct-2407",
        _MISTRAL,
        "",
        "[/INST]",
        "",
        TEXT + _NEMO,
        f'{_NEMO}</s>[TOOL_RESULTS]{{"content": R1, "call_id": "{_ID1}"}}[/TOOL_RESULTS]'
        f'[TOOL_RESULTS]{{"content": R2, "call_id": "{_ID2}"}}[/TOOL_RESULTS]',
        bos="<s>",
    ),
    "glm-4.6": Member(
        "GLM-4.6",
        *_GLM,
        "<|assistant|>",
        f"\n<think>{THOUGHT}</think>\n",
        _GLM_46,
        f"<think>{THOUGHT}</think>\n{_GLM_46}<|observation|>\n<tool_response>\nR1\n</tool_response>\n"
        "<tool_response>\nR2\n</tool_response><|assistant|>",
        end_of_calls="<|observation|>",
    ),
    "glm-4.7": Member(
        "GLM-4.7-Flash",
        *_GLM,
        "<|assistant|><think>",
        f"{THOUGHT}</think>",
        _GLM_47,
        f"<think>{THOUGHT}</think>{_GLM_47}<|observation|><tool_response>R1</tool_response>"
        "<tool_response>R2</tool_response><|assistant|><think>",
        end_of_calls="<|observation|>",
    ),
    "deepseek-r1": Member(
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        *_DEEPSEEK,
        "<｜Assistant｜><think>\n",
        _QWEN_THINKING,
        _R1,
        f"{_R1}{_EOS}<｜tool▁outputs▁begin｜>{_OUT}R1{_OUT_END}\n{_OUT}R2{_OUT_END}<｜tool▁outputs▁end｜>",
        bos=_BOS,
    ),
    "deepseek-v3.1": Member(
        "deepseek-ai-DeepSeek-V3.1",
        *_DEEPSEEK,
        "<｜Assistant｜><think>",
        f"{THOUGHT}</think>",
        _V31,
        f"{_V31}{_EOS}{_OUT}R1{_OUT_END}{_OUT}R2{_OUT_END}",
        bos=_BOS,
    ),
    "deepseek-v3.2": Member(
        "deepseek-ai-DeepSeek-V3.2",
        *_DEEPSEEK,
        "<｜Assistant｜><think>",
        f"{THOUGHT}</think>",
        _DSML,
        f"<think>{THOUGHT}</think>{_DSML}{_EOS}\n\n<function_results>\n<result>R1</result>\n<result>R2</result>\n"
        "</function_results>\n\n<think>",
        bos=_BOS,
    ),
    "kimi-k2": Member(
        "Kimi-K2-Thinking",
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <|tool_calls_section_begin|> "
        "<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "<think> </think>",
        _KIMI_TURN,
        f"<think>{THOUGHT}</think>",
        _KIMI,
        f"<think>{THOUGHT}</think>{_KIMI}<|im_end|><|im_system|>weather<|im_middle|>## Return of functions.weather:0\n"
        f"R1<|im_end|><|im_system|>clock<|im_middle|>## Return of functions.clock:1\nR2<|im_end|>{_KIMI_TURN}",
    ),
}

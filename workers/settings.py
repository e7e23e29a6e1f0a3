"""One model's settings. Flags, variables, the config file and the reference page all come from these fields."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from workers.text.presets import CALLS, REASONING

T = TypeVar("T")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOR_REQUESTS = "The default for requests that give none."
_SAMPLING = "For requests that give none. By default what the model's file recommends."


def setting(default: T, help: str, **rules: Any) -> T:
    """`rules` are `least`, `most`, `choices`, `is_number` for a float that is not seconds, and `secret`."""
    return field(default_factory=lambda: default, metadata={"help": help, "default": default, **rules})


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting(DEFAULT_MODEL, "A GGUF file, or a Hugging Face repo as owner/name[:QUANT][@REVISION].")
    revision: str | None = setting(None, "The repo's branch, tag or commit.")
    name: str | None = setting(None, "The name that requests use. By default the file's stem, or the repo.")
    aliases: tuple[str, ...] = setting((), "Other names that requests may use.")
    context_length: int | None = setting(
        None, "The most tokens in a prompt and its reply. By default the model's own, as far as it fits.", least=8
    )
    cache_tokens: int | None = setting(
        None,
        "Tokens in the cache that all requests share. By default what fits in a GPU's free memory; "
        "on a CPU, up to four contexts in half of the free memory.",
        least=8,
    )
    cache_type: str = setting(
        "f16",
        "How the cache is stored. q8_0 holds nearly twice the tokens, and may be slower.",
        choices=("f16", "bf16", "q8_0", "q4_0"),
    )
    host_cache_mb: int | None = setting(
        None,
        "Host memory in which each replica keeps conversations that have left its cache, and checkpoints. "
        "By default the replicas share a quarter of what is free once the weights are loaded.",
        least=0,
    )
    checkpoint_mb: int | None = setting(
        None,
        "The most memory for a recurrent or hybrid model's states on its device. By default a share of what is free.",
        least=1,
    )
    max_running: int = setting(64, "The most choices that one worker generates at once.", least=1, most=128)
    replicas: int | None = setting(
        None,
        "Workers for this model. By default one for each entry of gpus or cpus, or as many as the GPUs hold.",
        least=1,
    )
    gpus: tuple[str, ...] = setting(
        (), "Each replica's GPU, by index or UUID; 0+1 gives one replica two. `none` keeps the model on the CPU."
    )
    cpus: tuple[str, ...] = setting((), "Each replica's CPU cores, such as 0-7 or 0-3+8-11.")
    gpu_layers: int | None = setting(None, "Layers to put on the GPU. By default all that fit.", least=0)
    split_mode: str = setting(
        "layer",
        "How one replica uses several GPUs: each takes whole layers, or with `tensor` a part of every layer.",
        choices=("layer", "tensor"),
    )
    threads: int | None = setting(
        None, "Threads for each worker. By default its share of the physical cores that cgroups allow.", least=1
    )
    speculation: bool = setting(True, "Check guessed tokens in the same step, where that is measured to pay.")
    stream_interval: float = setting(
        0.05, "Seconds within which a stream's tokens are sent together. 0 sends each step's at once.", least=0, most=1
    )
    pooling: str = setting(
        "auto",
        "How an input becomes a vector. `rank` makes the model a reranker, and `none` one that generates.",
        choices=("auto", "none", "mean", "cls", "last", "rank"),
    )
    truncate: bool = setting(False, "Cut input that is too long to embed or rerank, unless a request says otherwise.")
    temperature: float | None = setting(None, _SAMPLING, least=0, most=100, is_number=True)
    top_p: float | None = setting(None, _SAMPLING, least=0, most=1, is_number=True)
    top_k: int | None = setting(None, _SAMPLING, least=0)
    min_p: float | None = setting(None, _SAMPLING, least=0, most=1, is_number=True)
    repetition_penalty: float | None = setting(None, _SAMPLING, least=0.01, most=100, is_number=True)
    presence_penalty: float | None = setting(None, _FOR_REQUESTS, least=-2, most=2, is_number=True)
    frequency_penalty: float | None = setting(None, _FOR_REQUESTS, least=-2, most=2, is_number=True)
    chat_template: str | None = setting(None, "A Jinja file to use instead of the model's own template.")
    dialect: str = setting("auto", "How the model writes tool calls.", choices=("auto", *CALLS))
    reasoning: str = setting("auto", "How the model marks its reasoning.", choices=("auto", "none", *REASONING))
    thinking_budget_tokens: int | None = setting(None, _FOR_REQUESTS, least=0)
    answer_reserve_tokens: int | None = setting(None, _FOR_REQUESTS, least=0)
    reasoning_effort: str | None = setting(None, _FOR_REQUESTS)
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Default template variables.")  # noqa: RUF009

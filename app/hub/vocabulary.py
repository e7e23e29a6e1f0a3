"""tokenizer.json, in llama.cpp's terms. A tokenizer that llama.cpp has no equal of is refused."""

import re

import gguf
from gguf import TokenType

from app.hub.checkpoint import Checkpoint, Json
from app.hub.errors import Unconvertible

WORD_START = "\u2581"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows pre-tokenizers only by name. Keys: the steps, and whether a word in the vocabulary skips merging.
PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA3_SPLIT, "bytes"), True): "llama-bpe",
    ((LLAMA3_SPLIT, "bytes"), False): "smaug-bpe",
    ((LLAMA3_SPLIT.replace("{1,3}", ""), "bytes"), False): "qwen2",
}


def add_bpe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    tokenizer = _read(checkpoint, "BPE")
    tokens, types = _tokens(tokenizer, checkpoint.config["vocab_size"])
    special = gguf.SpecialVocab(checkpoint.folder, load_merges=True, n_vocab=len(tokens))
    if tokenizer["model"].get("byte_fallback"):  # SentencePiece, as in Llama 2
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_adds_space_prefix(tokenizer))
        # llama.cpp makes the merge whose result scores highest, so earlier merges get higher scores.
        scores = {merge.replace(" ", ""): -rank for rank, merge in reversed(list(enumerate(special.merges)))}
        writer.add_token_scores([float(scores.get(token, -len(special.merges))) for token in tokens])
        types = [TokenType.BYTE if BYTE_TOKEN.fullmatch(t) else kind for t, kind in zip(tokens, types, strict=True)]
        special.merges, special.load_merges = [], False
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special.add_special_token.setdefault("bos", False)  # llama.cpp's default goes by family
    # A model may end on several tokens, and GGUF has room for two besides the main one.
    ends = checkpoint.read("generation_config.json").get("eos_token_id", checkpoint.config.get("eos_token_id"))
    spare = (role for role in ("eos", "eot", "eom") if role not in special.special_token_ids)
    for end in ends if isinstance(ends, list) else [ends]:
        if end not in (None, special.special_token_ids.get("eos")) and (role := next(spare, None)):
            special.special_token_ids[role] = end
    if (template := checkpoint.folder / "chat_template.jinja").exists():  # Transformers prefers it to the config's
        special.chat_template = template.read_text(encoding="utf-8")
    special.add_to_gguf(writer, quiet=True)


def add_wordpiece(checkpoint: Checkpoint, writer: gguf.GGUFWriter, size: int) -> None:
    tokenizer = _read(checkpoint, "WordPiece")
    match _steps(tokenizer):
        case [{"type": "BertNormalizer", "lowercase": lowercase, "strip_accents": strip}, {"type": "BertPreTokenizer"}]:
            writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
            writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strip is None else strip)
        case _:
            raise _unknown_splitting()
    tokens, types = _tokens(tokenizer, size)
    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    writer.add_token_list(
        [
            token if kind == TokenType.CONTROL else (WORD_START + token).removeprefix(WORD_START + "##")
            for token, kind in zip(tokens, types, strict=True)
        ]
    )
    writer.add_token_types(types)
    roles = ("bos", "eos", "unk", "sep", "pad", "mask")
    gguf.SpecialVocab(checkpoint.folder, special_token_types=roles, n_vocab=size).add_to_gguf(writer, quiet=True)


def _read(checkpoint: Checkpoint, kind: str) -> Json:
    tokenizer: Json = checkpoint.read("tokenizer.json")
    if tokenizer.get("model", {}).get("type") != kind:
        raise Unconvertible(f"it has no tokenizer.json with a {kind} tokenizer")
    return tokenizer


def _tokens(tokenizer: Json, size: int) -> tuple[list[str], list[TokenType]]:
    """List a token for each of the `size` rows of the embeddings, which often have rows to spare."""
    known = {index: (token, TokenType.NORMAL) for token, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        known[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    entries = [known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in entries], [kind for _, kind in entries]


def _steps(tokenizer: Json) -> list[Json]:
    """List what happens to text before the vocabulary sees it."""
    normalizer, splitter = tokenizer.get("normalizer") or {}, tokenizer.get("pre_tokenizer") or {}
    steps = normalizer.get("normalizers", [normalizer]) + splitter.get("pretokenizers", [splitter])
    return [step for step in steps if step]


def _pre_tokenizer(tokenizer: Json) -> str:
    key = tuple(map(_step_name, _steps(tokenizer))), bool(tokenizer["model"].get("ignore_merges"))
    if key not in PRE_TOKENIZERS:
        raise _unknown_splitting()
    return PRE_TOKENIZERS[key]


def _step_name(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(pattern)}}:
            return pattern
    raise _unknown_splitting()


def _adds_space_prefix(tokenizer: Json) -> bool:
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START}
    match _steps(tokenizer):
        case [{"type": "Metaspace", "split": False, "prepend_scheme": scheme}]:
            return bool(scheme != "never")
        case steps if steps in ([spaces], [{"type": "Prepend", "prepend": WORD_START}, spaces]):
            return len(steps) == 2
    raise _unknown_splitting()


def _unknown_splitting() -> Unconvertible:
    return Unconvertible("its tokenizer prepares text in a way that has no known equal in llama.cpp")

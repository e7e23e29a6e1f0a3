"""What GGUF files' names say: which are models, their quantization, and the parts of a split."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from app.hub.errors import ModelError, NotAModel
from app.hub.header import accessory_kind
from workers.model_file import part_names

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q4_K_XL", "Q4_0", "MXFP4", "F16", "BF16", "F32")
QUANT = re.compile(r"(?<![A-Z\d])(?:[IT]?Q\d(?:_[A-Z\d]{1,2})*|(?:BF|FP?)(?:16|32)|[A-Z]{2}FP4)(?![A-Z\d])")

_ACCESSORY = re.compile(
    r"""(?ix: mmproj | (?<![a-z\d]) (dflash\d* | dspark | eagle3) (?![a-z\d]) [^/]* $ | (^|/) (mtp | speculative) / )"""
    r"|(^|/)(mtp|tokenizer|vocoder)-[^/]*$"
)
_DRAFT, _MTP = (re.compile(rf"(?<![a-z]){word}(?![a-z])", re.IGNORECASE) for word in ("draft", "mtp"))


def is_named_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def quant_of(name: str) -> str:
    """Return the last quantization in `name`, in capitals, or "" if it has none."""
    return str(["", *QUANT.findall(name.upper())][-1])


def models(names: Iterable[str], source: str) -> list[str]:
    """Return each model's first part. Plain names come before variants': those without MTP, and then short ones."""
    firsts = {part_names(name)[0] for name in names if is_named_gguf(name) and not _is_accessory(name, source)}
    return sorted(firsts, key=lambda name: (bool(_MTP.search(name)), len(name), name))


def _is_accessory(name: str, source: str) -> bool:
    """MTP in the middle of a name settles nothing: it marks both a lone head and a whole model that has one."""
    # Models that were quantized with an importance matrix often say so in their names too.
    is_matrix = "imatrix" in Path(name).name.lower() and not quant_of(name)
    # A small model that is published by itself for drafting is still a whole model.
    is_draft = _DRAFT.search(name) and not _DRAFT.search(Path(source).name)
    return bool(is_matrix or is_draft or _ACCESSORY.search(name))


def pick(names: Iterable[str], quant: str, source: str, fetch: Callable[[str], Path]) -> Path:
    """Choose by name, and choose again if what `fetch` puts on disk turns out to be no model."""
    candidates = models(names, source)
    while candidates:
        name = _choose(candidates, quant, source)
        try:
            return first_part(fetch(name))
        except NotAModel:
            candidates.remove(name)
    raise NotAModel(
        f"{source} has no model, only files that go with one, such as draft heads and projectors. "
        "Name the model that they were made for."
    )


def _choose(names: list[str], quant: str, source: str) -> str:
    """Pick by `quant`, which may take in more of the name to tell variants apart, as UD-Q4_K_XL does."""
    plain = [name for name in names if not _MTP.search(name)]
    for group in [names] if quant else [plain, names]:
        if not quant and len(group) == 1:
            return group[0]
        for wanted in [quant] if quant else PREFERRED_QUANTS:
            for name in group:
                if quant_of(name) == quant_of(wanted) and wanted in name.upper():
                    return name
    offered = ", ".join(sorted({quant_of(name) or name for name in names}))
    raise ModelError(f"{source} has no {quant or 'default'} quantization. Name one of these: {offered}.")


def first_part(path: Path) -> Path:
    """Check that every part of the model at `path` is there and is GGUF, and that it is a model."""
    files = [path.with_name(name) for name in part_names(path.name)]
    for file in files:
        if not file.is_file():
            raise ModelError(f"{file} is missing or is not a file. A split model needs all its parts in one folder.")
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ModelError(f"{file} is not a GGUF file. If it should be one, download it again.")
    if kind := accessory_kind(files):
        raise NotAModel(f"{files[0]} is {kind}, not a model. Name the model that it was made for.")
    return files[0]

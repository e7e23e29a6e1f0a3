"""What GGUF files' names say: which are models, their quantization, and the parts of a split."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from app.hub.errors import ModelError

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q4_K_XL", "Q4_0", "MXFP4", "F16", "BF16", "F32")
QUANT = re.compile(r"(?<![A-Z\d])(?:[IT]?Q\d(?:_[A-Z\d]{1,2})*|(?:BF|FP?)(?:16|32)|[A-Z]{2}FP4)(?![A-Z\d])")
SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def is_named_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def quant_of(name: str) -> str:
    """Return the last quantization in `name`, in capitals, or "" if it has none."""
    return str(["", *QUANT.findall(name.upper())][-1])


def parts(name: str) -> list[str]:
    if not (split := SPLIT.fullmatch(name)):
        return [name]
    numbers = range(1, int(split["count"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}.gguf" for number in numbers] or [name]


def models(names: Iterable[str]) -> list[str]:
    """Return each model's first part. Shorter names come first, being the plain ones among variants."""
    firsts = {parts(name)[0] for name in names if is_named_gguf(name) and not _is_accessory(PurePosixPath(name).name)}
    return sorted(firsts, key=lambda name: (len(name), name))


def _is_accessory(name: str) -> bool:
    # Models that were quantized with an importance matrix often say so in their names too.
    return "mmproj" in name.lower() or ("imatrix" in name.lower() and not quant_of(name))


def choose(names: list[str], quant: str, source: str) -> str:
    """Pick by `quant`, which may take in more of the name to tell variants apart, as UD-Q4_K_XL does."""
    if not quant and len(names) == 1:
        return names[0]
    for wanted in [quant] if quant else PREFERRED_QUANTS:
        for name in names:
            if quant_of(name) == quant_of(wanted) and wanted in name.upper():
                return name
    offered = ", ".join(sorted({quant_of(name) or name for name in names}))
    raise ModelError(f"{source} has no {quant or 'default'} quantization. Name one of these: {offered}.")


def first_part(path: Path) -> Path:
    """Check that every part of the model at `path` is there and is GGUF."""
    files = [path.with_name(name) for name in parts(path.name)]
    for file in files:
        if not file.is_file():
            raise ModelError(f"{file} is missing or is not a file. A split model needs all its parts in one folder.")
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ModelError(f"{file} is not a GGUF file. If it should be one, download it again.")
    return files[0]

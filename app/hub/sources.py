"""Tell what MODEL names: a file, a folder or a Hugging Face repo."""

import hashlib
import os
import re
from pathlib import Path

from app.hub import ggufs
from app.hub.checkpoint import Checkpoint
from app.hub.convert import convert
from app.hub.errors import ModelError
from app.hub.repo import Repo

REPO = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[^@]+))?(?:@(?P<revision>.+))?", re.ASCII)


def pull(model: str, revision: str | None = None) -> Path:
    """Return the GGUF file for `model`, downloading and converting it if that has not been done before.

    `model` is a GGUF file, a folder in Hugging Face layout, or `owner/name[:QUANT][@REVISION]`.
    Progress goes to standard error. Every expected failure is a `ModelError`.
    """
    path = Path(os.path.expanduser(model)).absolute()
    try:
        if model and path.exists():
            if revision:
                raise ModelError(f"{path} is on disk, so it has no revision {revision!r}. Leave the revision out.")
            return _from_folder(path) if path.is_dir() else ggufs.first_part(path)
        return _parse_repo(model, revision, path).pull()
    except OSError as error:
        raise ModelError(f"Cannot get {model}: {error}.") from error


def _parse_repo(model: str, revision: str | None, path: Path) -> Repo:
    match = REPO.fullmatch(model)
    if not match or (model == match["id"] and ggufs.is_named_gguf(model)):
        raise ModelError(
            f"There is no model at {path if model else 'an empty path'}. "
            "Name a GGUF file, a model's folder, or a Hugging Face repo as owner/name[:QUANT][@REVISION]."
        )
    if revision and match["revision"] not in (None, revision):
        raise ModelError(f"Two revisions are given, {match['revision']!r} and {revision!r}. Keep one.")
    return Repo(match["id"], (match["quant"] or "").upper(), match["revision"] or revision or "main")


def _from_folder(folder: Path) -> Path:
    if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")):
        name = folder.resolve().name
        return convert(Checkpoint(folder, folder.joinpath), name, key=f"local/{_fingerprint(folder)}")
    if names := [file.name for file in folder.iterdir() if ggufs.is_named_gguf(file.name)]:
        return ggufs.pick(names, "", str(folder), folder.joinpath)
    raise ModelError(f"{folder} holds neither a GGUF file nor config.json with safetensors weights.")


def _fingerprint(folder: Path) -> str:
    """Stand in for a commit: change when a file does, without reading gigabytes at every start."""
    files = sorted(file for pattern in ("[!.]*", "[!.]*/*.json") for file in folder.glob(pattern) if file.is_file())
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]

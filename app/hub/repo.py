"""A model on the Hugging Face Hub."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download

from app.hub import ggufs
from app.hub.cache import cache_folder, drafting
from app.hub.checkpoint import DESCRIPTION_FILES, Checkpoint
from app.hub.convert import convert
from app.hub.errors import ModelError, Unconvertible, Unreachable
from workers.model_file import part_names

# The client lets its HTTP library's errors through, and which library that is depends on its version.
TransportError: type[Exception] = errors.HTTPError  # type: ignore[attr-defined]

LISTING_TIMEOUT_S = 30
SIGN_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Repo:
    id: str
    quant: str  # in capitals; empty for the default
    revision: str

    def pull(self) -> Path:
        remembered = self._remembered()
        if remembered and self._may_be_model(remembered):
            with suppress(OSError, ModelError):
                return ggufs.first_part(remembered)
        try:
            path = self._fetch()
        except Unreachable:
            if not (remembered and (mended := self._downloaded_beside(remembered))):
                raise
            path = mended
        self._remember(path)
        if not self.quant:  # the default starts offline under its own name too
            replace(self, quant=ggufs.quant_of(path.name))._remember(path)
        return path

    def _may_be_model(self, path: Path) -> bool:
        snapshot = _snapshot_of(path)
        return not snapshot or bool(ggufs.models([str(path.relative_to(snapshot))], self.id))

    def _downloaded_beside(self, path: Path) -> Path | None:
        """Without the listing, a record that is wrong can still be mended from the same commit's files on disk."""
        if snapshot := _snapshot_of(path):
            names = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*")]
            with suppress(ModelError):
                return ggufs.pick(names, self.quant, self.id, snapshot.joinpath)
        return None

    def _fetch(self) -> Path:
        with self._explained():
            info = HfApi().model_info(self.id, revision=self.revision, timeout=LISTING_TIMEOUT_S)
        commit, names = info.sha or self.revision, [file.rfilename for file in info.siblings or []]
        download = partial(self._download, commit)

        def download_parts(name: str) -> Path:
            if missing := [part for part in part_names(name) if part not in names]:
                raise ModelError(f"{self.id} lacks {missing[0]}, part of a split model. Name another quantization.")
            first, *_ = map(download, part_names(name))
            return first

        has_weights = "config.json" in names and any(name.endswith(".safetensors") for name in names)
        if ggufs.models(names, self.id) or (not has_weights and any(map(ggufs.is_named_gguf, names))):
            return ggufs.pick(names, self.quant, self.id, download_parts)
        if not has_weights:
            raise Unconvertible(f"{self.id} has neither GGUF files nor config.json with safetensors weights")
        files = {name: download(name) for name in DESCRIPTION_FILES if name in names}
        checkpoint = Checkpoint(files["config.json"].parent, download)
        return convert(
            checkpoint, self.id.split("/")[1], key=f"{self.id.replace('/', '--')}/{commit}", quant=self.quant
        )

    def _download(self, commit: str, name: str) -> Path:
        with self._explained():
            return Path(hf_hub_download(self.id, name, revision=commit))

    def _record(self) -> Path:
        choice = hashlib.sha256(f"{self.quant}@{self.revision}".encode()).hexdigest()[:16]
        return cache_folder() / "pulled" / self.id / choice

    def _remembered(self) -> Path | None:
        """The Hub's own cache will not do as the record: without the listing it cannot say which is the default."""
        with suppress(OSError):
            return Path(self._record().read_text())
        return None

    def _remember(self, path: Path) -> None:
        with drafting(self._record()) as draft:
            draft.write_text(str(path))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.id} is gated. Accept its terms at https://huggingface.co/{self.id}, then {SIGN_IN}."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{self.id} is neither a path here nor a repo that Hugging Face shows. "
                f"Check the spelling; for a private repo, {SIGN_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.id} has no branch, tag or commit {self.revision!r}.") from error
        except errors.HfHubHTTPError as error:
            raise ModelError(
                f"Hugging Face answered {error.response.status_code} for {error.response.url}. "
                f"Check the name, or try again later; if the repo needs an account, {SIGN_IN}."
            ) from error
        except (TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
            raise Unreachable(
                f"Cannot reach Hugging Face, and the model of {self.id} is not on disk ({type(error).__name__}). "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a GGUF file that is on disk."
            ) from error


def _snapshot_of(path: Path) -> Path | None:
    """The folder of a download's commit in the Hub's cache. A converted model has none."""
    return next((folder for folder in path.parents if folder.parent.parent.name.startswith("models--")), None)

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
from app.hub.errors import ModelError, Unconvertible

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
        # The Hub's own cache will not do as the record: without the listing it cannot say which file is the default.
        with suppress(OSError, ModelError):
            return ggufs.first_part(Path(self._record().read_text()))
        with self._explained():
            info = HfApi().model_info(self.id, revision=self.revision, timeout=LISTING_TIMEOUT_S)
        commit = info.sha or self.revision
        path = self._fetch(commit, [file.rfilename for file in info.siblings or []])
        self._remember(path)
        if not self.quant:  # the default starts offline under its own name too
            replace(self, quant=ggufs.quant_of(path.name))._remember(path)
        return path

    def _fetch(self, commit: str, names: list[str]) -> Path:
        download = partial(self._download, commit)
        if models := ggufs.models(names):
            parts = ggufs.parts(ggufs.choose(models, self.quant, self.id))
            if missing := [part for part in parts if part not in names]:
                raise ModelError(f"{self.id} lacks {missing[0]}, part of a split model. Name another quantization.")
            first, *_ = map(download, parts)
            return ggufs.first_part(first)
        if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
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
            raise ModelError(
                f"Cannot reach Hugging Face, and {self.id} has not been pulled before ({type(error).__name__}). "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a GGUF file that is on disk."
            ) from error

"""Get a model onto disk as a GGUF file."""

from app.hub.errors import ModelError
from app.hub.sources import pull

__all__ = ["ModelError", "pull"]

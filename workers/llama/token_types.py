"""A BERT cross-encoder learnt to read its document as token type 1, and llama.cpp gives every token type 0.

So a document's tokens are given ids past the vocabulary. A file that we converted has embeddings for those ids, which
include the difference between the types. For any other, we look the embeddings up and add it ourselves.
"""

from collections.abc import Sequence

import gguf
import numpy as np

from workers.errors import StartupError
from workers.llama.context import Floats
from workers.llama.model import Model


class TokenTypes:
    def __init__(self, model: Model) -> None:
        self.document_offset = int(model.metadata("lastword.document_token_offset") or 0)
        self._words: tuple[np.ndarray, gguf.GGMLQuantizationType] | None = None
        is_cross_encoder = model.pooling == "rank" and model.architecture == "bert" and model.is_wordpiece
        if self.document_offset or not is_cross_encoder:
            return
        if not model.has_tensor("cls.weight"):
            raise StartupError(
                f"{model.file.path} cannot rank rightly: it lacks BERT's pooler, which llama.cpp's converter leaves "
                "out. Name the model's own repo, such as cross-encoder/ms-marco-MiniLM-L6-v2, to have it converted."
            )
        tensors = {tensor.name: tensor for part in model.file.parts for tensor in gguf.GGUFReader(part).tensors}
        words, types = tensors["token_embd.weight"], tensors.get("token_types.weight")
        if types and len(rows := gguf.dequantize(types.data, types.tensor_type)) > 1:
            self.document_offset, self._words = model.vocabulary_size, (np.array(words.data), words.tensor_type)
            self._difference = rows[1] - rows[0]

    def embeddings(self, tokens: Sequence[int]) -> Floats | None:
        """What llama.cpp must be given in place of `tokens`, if anything."""
        if self._words is None:
            return None
        table, kind = self._words
        types, ids = np.divmod(tokens, self.document_offset)
        return np.array(gguf.dequantize(table[ids], kind) + types[:, None] * self._difference, np.float32)

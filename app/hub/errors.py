"""The failures that a user can expect and mend."""


class ModelError(Exception):
    """One paragraph that says what is wrong and what to do. It needs no traceback."""


class NotAModel(ModelError):
    """A file that only works beside a model: a draft head, an MTP head or a projector."""


class Unreachable(ModelError):
    """Hugging Face gave no answer."""


class Unconvertible(ModelError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot convert this model: {reason}. Name a repo that has it as GGUF (search huggingface.co for "
            "its name and 'GGUF'), or convert it with llama.cpp's convert_hf_to_gguf.py and name that file."
        )

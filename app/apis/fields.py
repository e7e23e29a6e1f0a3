"""Marshmallow fields that take JSON's types strictly, and the limits that requests must keep to."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import orjson
from marshmallow import EXCLUDE, Schema, ValidationError, fields, missing, post_load, pre_load, validate

from workers.messages import Json
from workers.text.dialects import TOOL_NAME

MAX_MESSAGES = 10_000
MAX_ARGUMENT_BRACKETS = 200_000
MAX_CONTENT_PARTS = 1_000
MAX_CHOICES = 128  # n
MAX_PROMPTS = 2_048  # times n; also the inputs of an embedding request and the documents to rerank
MAX_STOPS = 256
MAX_STOP_CHARS = 1_024
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 1 << 19
MAX_TOP_LOGPROBS = 20
MAX_TOKEN_IDS = 1 << 20
STATELESS = "This server stores nothing: send the whole conversation each time."
TEXT_ONLY = "This server takes text only: no images, audio or files."
UNSEEN = "[An image or a file was here. You can read only text, so say so if it matters.]"
MEDIA_TYPES = ("image", "image_url", "input_image", "file", "input_file", "input_audio", "audio_url", "video_url")
_LIKE_CONTENT = ("text", "parts", "message", "body", "output", "result", "results", "response", "value", "data")
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_INT64 = 2**63 - 1


class Body(Schema):
    """In every object, null means absent and an unknown field is ignored."""

    class Meta:
        unknown = EXCLUDE

    error_messages = {"type": "Not an object."}  # noqa: RUF012

    @pre_load
    def _drop_nulls(self, data: Any, **_: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Integer(fields.Integer):
    def __init__(self, least: int = 0, most: int = _INT64, **options: Any) -> None:
        error = "Must be {min} or more, and fit in 64 bits." if most == _INT64 else None
        super().__init__(strict=True, validate=validate.Range(least, most, error=error), **options)

    def _validated(self, value: Any) -> int:
        return super()._validated(int(value) if isinstance(value, float) and value.is_integer() else value)


class Number(fields.Float):
    def __init__(self, least: float, most: float, **options: Any) -> None:
        super().__init__(validate=validate.Range(least, most), **options)

    def _validated(self, value: Any) -> float:
        if isinstance(value, str):
            raise self.make_error("invalid")
        return super()._validated(value)


class Boolean(fields.Boolean):
    def _deserialize(self, value: Any, *_: Any, **__: Any) -> bool:
        if not isinstance(value, bool):
            raise self.make_error("invalid")
        return value


class Items(fields.List[Any]):
    """A list whose length is checked before its items, so that an overlong one is refused at once."""

    def __init__(self, item: fields.Field[Any] | type[Schema], most: int, least: int = 0, **options: Any) -> None:
        inner = item if isinstance(item, fields.Field) else fields.Nested(item)
        self._length = validate.Length(least, most, error="Must have from {min} to {max} items.")
        super().__init__(inner, validate=self._length, **options)

    def _deserialize(self, value: Any, *args: Any, **options: Any) -> list[Any]:
        if not isinstance(value, list):
            raise self.make_error("invalid")
        return super()._deserialize(self._length(value), *args, **options)


class TokenIds(fields.Field[tuple[int, ...]]):
    """The worker, which knows the vocabulary, checks their range."""

    def __init__(self, most: int = MAX_TOKEN_IDS, **options: Any) -> None:
        super().__init__(metadata={"type": "array", "items": {"type": "integer"}, "maxItems": most}, **options)
        self._most = most

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> tuple[int, ...]:
        if not isinstance(value, list) or len(value) > self._most or not set(map(type, value)) <= {int}:
            raise ValidationError(f"Must be a list of up to {self._most} token ids.")
        return tuple(value)


class JsonObject(fields.Field[Json]):
    """An object of the caller's own design, such as a schema."""

    def __init__(self, **options: Any) -> None:
        super().__init__(metadata={"type": "object"}, **options)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Json:
        if not isinstance(value, dict):
            raise ValidationError("Not an object.")
        if len(orjson.dumps(value)) > MAX_SCHEMA_BYTES:
            raise ValidationError(f"Over the limit of {MAX_SCHEMA_BYTES} bytes.")
        return value


class Either(fields.Field[Any]):
    """One of several fields, chosen by the value's JSON type."""

    def __init__(self, by_type: Mapping[type, fields.Field[Any]], **options: Any) -> None:
        super().__init__(**options)
        self.by_type = by_type

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Any:
        if type(value) not in self.by_type:
            names: dict[type, str] = {str: "a string", list: "a list", dict: "an object", bool: "a boolean"}
            hint = f" {TEXT_ONLY}" if isinstance(value, dict) and str in self.by_type else ""
            raise ValidationError(f"Must be {' or '.join(names[kind] for kind in self.by_type)}.{hint}")
        return self.by_type[type(value)].deserialize(value)


class Tagged(fields.Field[Any]):
    """One of several objects, chosen by its `type`. One of any other type gets `refusal`, or loads as None."""

    def __init__(self, by_tag: Mapping[str, type[Schema]], untagged: str = "", refusal: str = "", **options: Any):
        super().__init__(**options)
        self.by_tag = {tag: fields.Nested(schema) for tag, schema in by_tag.items()}
        self.untagged, self.refusal = untagged, refusal

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Any:
        if not isinstance(value, dict):
            raise ValidationError("Not an object.")
        tag = value.get("type") or self.untagged
        if tag and isinstance(tag, str):
            if tag in self.by_tag:
                return self.by_tag[tag].deserialize(value)
            if not self.refusal:
                return None
        raise ValidationError({"type": [f"Must be one of: {', '.join(self.by_tag)}. {self.refusal}".strip()]})


class TextPart(Body):
    text = fields.String(required=True)

    @post_load
    def _as_text(self, data: Json, **_: Any) -> Any:
        return data["text"]


class MediaPart(Body):
    """Refusing it would end the conversation for good, since a client sends its history again with every turn."""

    @post_load
    def _as_note(self, data: Json, **_: Any) -> str:
        return UNSEEN


MEDIA = dict.fromkeys(MEDIA_TYPES, MediaPart)


def refuse_latest_media(messages: Any, param: str) -> None:
    """The user's latest turn, of one message or several, is the one that the client can still change."""
    index = len(messages) - 1 if isinstance(messages, list) else -1
    while index >= 0 and messages[index].get("role") in ("system", "developer", "assistant"):  # or a prefill
        index -= 1
    last = index
    while index >= 0 and (role := messages[index].get("role")) in ("user", "system", "developer"):
        if 0 < index < last and messages[index - 1].get("type") == "function_call_output":
            return  # Codex puts a tool's image here, and its user cannot take it out
        content = messages[index].get("content") if role == "user" else None
        for place, part in enumerate(content if isinstance(content, list) else ()):
            source = part.get("source") if part["type"] == "document" else {"type": "text"}
            if part["type"] in MEDIA_TYPES or source["type"] != "text":
                raise ValidationError({param: {index: {"content": {place: {"type": [TEXT_ONLY]}}}}})
        index -= 1


def refuse_misspelt_content(given: Json, known: Mapping[str, Any]) -> None:
    """For a message that has turned out empty."""
    for name in list(given)[:64]:
        is_like_content = name in _LIKE_CONTENT or get_close_matches(name[:16].lower(), ["content"])
        if name not in known and given[name] not in _EMPTY and is_like_content:
            raise ValidationError(f"Missing, and {name[:64]} is not a field of a message.", "content")


class Text(Either):
    """A string, or a list of parts that each load as one, always loaded as one string."""

    def __init__(self, parts: Mapping[str, type[Schema]], **options: Any) -> None:
        listed = Items(Tagged(parts, refusal=TEXT_ONLY), MAX_CONTENT_PARTS)
        super().__init__({str: fields.String(), list: listed}, **options)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> str:
        loaded = super()._deserialize(value)
        return loaded if isinstance(loaded, str) else "\n".join(filter(None, loaded))


class Inputs(Either):
    """A text, a list of token ids, or a list of either, always loaded as a tuple of inputs."""

    def __init__(self, **options: Any) -> None:
        one = Either({str: fields.String(), list: TokenIds()})
        super().__init__({str: fields.String(), list: Items(one, MAX_PROMPTS, least=1)}, **options)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> tuple[str | tuple[int, ...], ...]:
        if isinstance(value, list) and value and type(value[0]) is int:
            return (TokenIds().deserialize(value),)
        loaded = super()._deserialize(value)
        return (loaded,) if isinstance(loaded, str) else tuple(loaded)


class Unsupported(fields.Field[Any]):
    """A field of some other server's that would change the reply. Only its no-op values are accepted."""

    def __init__(self, *no_ops: Any, instead: str = "", why: str = "") -> None:
        self._no_ops: tuple[Any, ...] = (*no_ops, *_EMPTY)
        self._message = f"Not supported. {f'Use {instead}.' if instead else why}".strip()
        super().__init__(metadata={"description": self._message, "deprecated": True})

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Any:
        if value not in self._no_ops:
            raise ValidationError(self._message)
        return missing


def ignored() -> fields.Raw:
    """Bookkeeping that cannot change a reply."""
    return fields.Raw(metadata={"description": "Accepted and ignored."})


def one_of(*choices: str, **options: Any) -> fields.String:
    return fields.String(validate=validate.OneOf(choices), **options)


def tool_name(**options: Any) -> fields.String:
    rule = validate.Regexp(f"^{TOOL_NAME}\\Z", error="Must be 1 to 128 letters, digits or any of _ - . : /")
    return fields.String(validate=rule, metadata={"pattern": f"^{TOOL_NAME}$"}, **options)  # JSON Schema has no \Z


def stop_strings() -> Items:
    return Items(fields.String(validate=validate.Length(max=MAX_STOP_CHARS)), MAX_STOPS)

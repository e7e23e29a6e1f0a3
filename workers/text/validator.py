"""The process that `checks` starts. For each line of a schema and texts, it prints what is wrong, if anything."""

import json
import os
import re
import resource
import sys
from typing import Any

import jsonschema_rs

_MOST_BYTES = 512 << 20
# Schemas seldom keep to the draft that they name. The newest that can read one honours the most of its keywords.
_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)
_PLAIN_WORDS = {
    r"^Resource '": "$ref must point inside the schema, because nothing is fetched",
    r"Pointer '(.*)' does not exist": r"$ref leads nowhere: #\1",
}


def _fault(schema: Any, texts: list[str]) -> str:
    faults = []
    for draft in _DRAFTS:
        try:
            validator = draft(schema, validate_formats=True, offline=True)
            break
        except ValueError as error:
            faults.append(_words(error))
    else:
        plain = (match.expand(words) for sign, words in _PLAIN_WORDS.items() if (match := re.search(sign, faults[0])))
        return next(plain, f"it is not a valid JSON schema: {faults[0]}")
    for text in texts:
        try:
            validator.validate(json.loads(text))
        except ValueError as error:
            return _words(error)
    return ""


def _words(error: ValueError) -> str:
    """The library's message begins with the value, which may be long, and ends with what is wrong."""
    message = getattr(error, "message", str(error))
    place = "".join(f"/{step}" for step in getattr(error, "instance_path", ()))[:100]
    return f"at {place}, " * bool(place) + (message if len(message) < 300 else f"{message[:100]} ... {message[-180:]}")


if __name__ == "__main__":
    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)
    for line in sys.stdin:
        print(json.dumps(_fault(*json.loads(line))), flush=True)

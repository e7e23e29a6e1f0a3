"""`python -m app.settings_page docs/configuration.md` writes that page's tables anew from the settings' fields."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Any

from app.keys import Key
from app.settings import ServerSettings, value_type
from workers.settings import ModelSettings

_CLASSES = {kind.__name__: kind for kind in (ServerSettings, ModelSettings, Key)}
_TYPES = {int: "integer", float: "seconds", str: "text", bool: "true or false", tuple: "list", dict: "table"}


def _row(field: dataclasses.Field[Any]) -> str:
    rules = field.metadata
    kind = "number" if rules.get("is_number") else _TYPES[value_type(field)]
    values = ", ".join(f"`{choice}`" for choice in rules.get("choices", ())) or kind
    if "least" in rules:
        values += f", {rules['least']} " + (f"to {rules['most']}" if "most" in rules else "or more")
    default = "" if rules["default"] in (None, (), "") else f"`{json.dumps(rules['default'])}`"
    return f"| `{field.name}` | {values} | {default} | {rules['help']} |\n"


def refresh(page: str) -> str:
    def table(marker: re.Match[str]) -> str:
        rows = "".join(map(_row, dataclasses.fields(_CLASSES[marker[2]])))
        return f"{marker[1]}| Setting | Values | Default | Meaning |\n| --- | --- | --- | --- |\n{rows}"

    return re.sub(r"(<!-- generated from (\w+) -->\n\n)(?:\|.*\n)+", table, page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refresh(path.read_text()))

"""Check a finished reply against the schemas that no grammar could wholly enforce.

This happens on the request's own thread, where it keeps no other stream waiting.
"""

from collections import defaultdict
from collections.abc import Iterable

from workers.errors import RequestError
from workers.messages import Chat, Generate
from workers.text.checks import first_fault


def check_schemas(task: Generate, written: Iterable[tuple[str, str]]) -> None:
    """`written` has each call's name and arguments, and each answer under an empty name."""
    texts: defaultdict[str, list[str]] = defaultdict(list)
    for name, text in written:
        texts[name].append(text)
    if not texts:
        return
    prompt = task.prompts[0]
    schemas = {tool.name: tool.parameters for tool in prompt.tools if tool.strict} if isinstance(prompt, Chat) else {}
    schemas |= {"": task.format.value} if task.format and task.format.kind == "json" else {}
    names = [name for name in texts if name in schemas]
    if fault := first_fault([(schemas[name], texts[name]) for name in names]):
        name = names[fault[0]]
        param = task.format.param if task.format and not name else "tools"
        subject = f"call to {name}" if name else "answer"
        message = f"{param}: the model's {subject} failed the check against its schema: {fault[1]}."
        raise RequestError(message, param, "schema_mismatch", 422)

"""Check values against JSON schemas, for what no grammar could enforce.

A caller's schema is a program that may never end, so the library runs in a process of its own, with limits.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from workers.messages import Json
from workers.text.schema_rewriting import all_standard

CPU_SECONDS = 2
_SCRIPT = str(Path(__file__).with_name("validator.py"))
_PROCESSES = threading.BoundedSemaphore(16)


def first_fault(cases: Sequence[tuple[Json, list[str]]]) -> tuple[int, str] | None:
    """Each case is a schema and texts that must match it. Returns the first case that fails, and why."""
    lines = [json.dumps([all_standard(schema), texts]) for schema, texts in cases]
    if not lines:
        return None
    with _PROCESSES:
        command = [sys.executable, "-P", _SCRIPT, str(CPU_SECONDS)]
        result = subprocess.run(command, input="\n".join(lines).encode(), capture_output=True, check=False)
    verdicts = [json.loads(line) for line in result.stdout.splitlines()]
    if result.returncode:
        verdicts.append(f"checking it takes more than {CPU_SECONDS} s of CPU, or too much memory")
    return next(((index, verdict) for index, verdict in enumerate(verdicts[: len(cases)]) if verdict), None)


def first_unusable(schemas: dict[str, Json]) -> tuple[str, str] | None:
    """The name of a schema that nothing could be checked against, and why."""
    fault = first_fault([(schema, []) for schema in schemas.values()])
    return fault and (list(schemas)[fault[0]], fault[1])

"""Run a chat template as Hugging Face's library does, under a watch that can stop it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from workers.errors import RequestError
from workers.messages import Json
from workers.text.watch import Watch

_TICKS_A_CHECK = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))
_WATCH: ContextVar[tuple[Watch, Iterator[int]] | None] = ContextVar("watch", default=None)


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    def listed(items: Any) -> list[Any]:
        if not isinstance(items, Iterator):  # which is what `map` and `select` give
            raise TypeError(f"{type(items).__name__} is not JSON")
        return list(items)

    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=listed, **options)


@pass_context  # or the compiler would fold it into a constant
def _tick(*_: Any) -> None:
    if (watched := _WATCH.get()) and not next(watched[1]) % _TICKS_A_CHECK:
        watched[0].check()


class _Sandbox(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a long rendering goes into reading messages and flags, which need none of the sandbox's checks."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is dict and attribute == "get":
            return obj.get
        if type(obj) is Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


# Not the immutable sandbox: Kimi's templates append to lists, and all they can reach is one request's copy.
_ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_ENVIRONMENT.filters |= {"tojson": _tojson, "tick": _tick}
_ENVIRONMENT.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: f"{datetime.now():{form}}"}


@contextmanager
def watched_by(watch: Watch) -> Iterator[None]:
    """For all that this thread renders within the block."""
    token = _WATCH.set((watch, count()))
    try:
        yield
    finally:
        _WATCH.reset(token)


class Program:
    def __init__(self, source: str, tool_source: str, bos: str, eos: str) -> None:
        """`tool_source` is the separate template that some models have for requests with tools."""
        self._plain = _compiled(source)
        self._with_tools = _compiled(tool_source) if tool_source else self._plain
        self._constants = {"bos_token": bos, "eos_token": eos}
        self._wants_functions = "+ functions" in source  # FireFunction's name for the tools, as text

    def render(self, messages: list[Json], variables: Json) -> str:
        tools = variables.get("tools")
        defaults: Json = {"documents": None}
        if self._wants_functions:
            defaults |= {"functions": _tojson(tools or [], indent=2), "datetime": f"{datetime.now():%b %d %Y}"}
        return (self._with_tools if tools else self._plain).render(
            defaults | variables | self._constants, messages=messages
        )

    def sample(self, messages: list[Json], variables: Json) -> str:
        """Empty if the template fails."""
        try:
            return self.render(messages, variables)
        except RequestError:
            raise
        except Exception:  # a template is a program, and can fail in any way
            return ""


def _compiled(source: str) -> Template:
    tree = _ENVIRONMENT.parse(source)
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        if isinstance(node, nodes.For):
            _leave_early(node)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(nodes.Filter(nodes.Const(None), "tick", [], [], None, None)))
    tree.set_lineno(1).set_environment(_ENVIRONMENT)
    return _ENVIRONMENT.from_string(tree)


def _leave_early(loop: nodes.For) -> None:
    """Templates that do without `break` set a flag and idle through the rest, which takes quadratic time in all."""
    own = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx == "store")}
    match loop.body, loop.else_:
        case [
            nodes.If(test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=flags))), elif_=[], else_=[]) as only
        ], []:
            only.else_ = [nodes.Break()] * (flags not in own)
        case [nodes.If(test=nodes.Getattr(node=nodes.Name(name=flags)), body=[]) as only], []:
            only.body = [nodes.Break()] * (flags not in own)
        case [
            nodes.If(
                body=[nodes.Assign(target=nodes.NSRef(name=flags), node=nodes.Const())], elif_=[], else_=[]
            ) as only
        ], []:
            only.body += [nodes.Break()] * (flags not in own)  # all that the rest could do is to set it again

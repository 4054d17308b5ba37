"""Stops a chat template that runs too long or writes too much.

A template is the model's own program. Its loops may be quadratic, and it may repeat a caller's value for each message.
Jinja has no limits of its own, so a look at the clock is compiled into every loop and every macro.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from jinja2 import Environment, Template, nodes, pass_context

_TIMED, _CHECKED = "reins timed", "reins checked"  # The names have a space, so that no template can write them.
FREE_SECONDS = 0.05  # Most renderings end within this time, and never ask the system for their processor time.


class OverLimit(BaseException):
    """It is no Exception, because Jinja takes some of those to mean that a value is undefined, and goes on."""

    def __init__(self, is_time: bool) -> None:
        self.is_time = is_time


class RenderLimits:
    """Within its block, all renderings together get `seconds` of processor time, and each may write `characters`."""

    def __init__(self, seconds: float, characters: float) -> None:
        self.characters = characters
        self._seconds = seconds
        self._deadline: float | None = None
        self.check_at = time.monotonic() + min(seconds, FREE_SECONDS)

    def __enter__(self) -> None:
        self._token = _limits.set(self)

    def __exit__(self, *error: Any) -> None:
        _limits.reset(self._token)

    def check(self) -> None:
        self._deadline = self._deadline or time.thread_time() + self._seconds
        if (left := self._deadline - time.thread_time()) < 0:
            raise OverLimit(is_time=True)
        self.check_at = time.monotonic() + left  # A thread cannot use more time than passes.


_limits = ContextVar("limits", default=RenderLimits(math.inf, math.inf))  # noqa: B039


def compile_limited(environment: Environment, source: str) -> Template:
    environment.filters |= {_TIMED: _timed, _CHECKED: _checked}
    tree = environment.parse(source)
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))):
        if isinstance(node, nodes.For):
            node.iter = _filter(node.iter, _TIMED)
        if not isinstance(node, nodes.For) or node.recursive:  # It can call itself without passing a loop's start.
            node.body.insert(0, nodes.ExprStmt(_filter(nodes.Const(None), _CHECKED)))  # type: ignore[attr-defined]
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree)


def render_limited(template: Template, variables: dict[str, Any]) -> str:
    parts, room = [], _limits.get().characters
    for part in template.generate(variables):
        parts.append(part)
        if (room := room - len(part)) < 0:
            raise OverLimit(is_time=False)
    return "".join(parts)


def _filter(value: Any, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


@pass_context  # This keeps Jinja from running the filter while it compiles.
def _timed(context: Any, items: Iterable[Any]) -> Iterator[Any]:
    limits = _limits.get()
    for item in items:
        if time.monotonic() > limits.check_at:
            limits.check()
        yield item


@pass_context
def _checked(context: Any, nothing: None) -> None:
    if time.monotonic() > (limits := _limits.get()).check_at:
        limits.check()

"""The executor's functions offer hooks, and each feature declares its handlers for them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Handler = TypeVar("Handler")
Function = Callable[..., Any]


class Hook(Generic[Handler]):
    def __init__(self, *order: str) -> None:
        """`order`: the features, as they are called. Any other follows them, in the order of the names."""
        self._place = {feature: index for index, feature in enumerate(order)}
        self._declared: list[tuple[str, Handler]] = []
        self.handlers: tuple[Handler, ...] = ()

    def add(self, feature: str, handler: Handler) -> Handler:
        self._declared.append((feature, handler))
        self._declared.sort(key=lambda entry: (self._place.get(entry[0], len(self._place)), entry[0]))
        self.handlers = tuple(handler for _, handler in self._declared)
        return handler


def handles(feature: str, hook: Hook[Handler]) -> Callable[[Handler], Handler]:
    return functools.partial(hook.add, feature)


def around_function(body: Function) -> Callable[[Function], Function]:
    """Makes a decorator of `body`, which is given the function, None, and the arguments."""
    return lambda function: _like(function, lambda *args, **kwargs: body(function, None, *args, **kwargs))


def around_method(body: Function) -> Callable[[Function], Function]:
    """Makes a decorator of `body`, which is given the bound method, its instance, and the arguments."""

    def decorate(method: Function) -> Function:
        def call(self: object, /, *args: object, **kwargs: object) -> object:
            if torch.compiler.is_compiling():
                return method(self, *args, **kwargs)
            return body(method.__get__(self), self, *args, **kwargs)

        return _like(method, call)

    return decorate


def _like(function: Function, call: Function) -> Function:
    async def awaited(*args: object, **kwargs: object) -> object:
        return await call(*args, **kwargs)

    return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else call)

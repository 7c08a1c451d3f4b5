"""What seams are made of: wrappers round upstream's functions, and the hooks by which they call patches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, TypeVar

from .scopes import NOTHING, Scope
from .source import Site, SourceTree

Handler = TypeVar("Handler")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


@dataclass(frozen=True)
class Wrapping:
    """The one wrapper of one of upstream's functions."""

    site: Site
    #: Takes the function, bound if it is a method; then its instance, or None; then its arguments.
    wrapper: Callable[..., object]
    #: Whether it must stay a plain method: `torch.compile` and `weakref.WeakMethod` fail on a proxy.
    plain: bool
    hooks: tuple[Hook[Any], ...] = ()


class Hook(Generic[Handler]):
    def __init__(self, *order: str, needs: tuple[Site | Shaped[..., object], ...] = ()) -> None:
        """`order`: the patches, as they are called. Any other follows them, in the order of the names.

        `needs`: what a handler may rely on, beside the sites that call it.
        """
        self.order, self.needs = order, needs
        self.wrappings: list[Wrapping] = []
        self.handlers: tuple[Handler, ...] = ()

    def attach(self, handlers: list[tuple[str, Handler]]) -> None:
        """Sets the handlers, each given with its patch's name."""
        place = {name: index for index, name in enumerate(self.order)}
        ordered = sorted(handlers, key=lambda entry: (place.get(entry[0], len(place)), entry[0]))
        self.handlers = tuple(handler for _, handler in ordered)


def wraps(site: Site, *hooks: Hook[Any], plain: bool = False) -> Callable[[Wrapper], Wrapper]:
    """Declares the wrapper of `site`. It is set only if a patch that applies uses one of the `hooks`."""

    def declare(wrapper: Wrapper) -> Wrapper:
        for hook in hooks:
            hook.wrappings.append(Wrapping(site, wrapper, plain, hooks))
        return wrapper

    return declare


def tell(hook: Hook[Callable[Arguments, None]], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
    for handler in hook.handlers:
        handler(*args, **kwargs)


def within(
    hook: Hook[Callable[Arguments, Scope]], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Scope:
    """The handlers' scopes as one, the first outermost."""
    found: Scope = NOTHING
    for handler in hook.handlers:
        if (scope := handler(*args, **kwargs)) is not NOTHING:
            found = scope if found is NOTHING else _nested(found, scope)
    return found


@contextlib.contextmanager
def _nested(outer: Scope, inner: Scope) -> Iterator[None]:
    with outer, inner:
        yield


class Shaped(Generic[Arguments, Result]):
    """A function with one body for each shape that upstream has had. `pick` chooses, once, at import."""

    def __init__(self, sites: tuple[Site, ...], body: Callable[Arguments, Result]) -> None:
        self.shapes = [(sites, body)]
        self._body = body

    def otherwise(self, *sites: Site) -> Callable[[Callable[Arguments, Result]], None]:
        return lambda body: self.shapes.append((sites, body))

    def fitting(self, tree: SourceTree) -> tuple[tuple[Site, ...], Callable[Arguments, Result]]:
        """The first shape whose sites the tree has. Failing that, the first of all."""
        return next((shape for shape in self.shapes if all(map(tree.has, shape[0]))), self.shapes[0])

    def pick(self, tree: SourceTree) -> None:
        self._body = self.fitting(tree)[1]

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._body(*args, **kwargs)


def shape(*sites: Site) -> Callable[[Callable[Arguments, Result]], Shaped[Arguments, Result]]:
    return lambda body: Shaped(sites, body)


@dataclass(eq=False)
class Form:
    """An earlier or later form of a seam, with what makes it look like the one that the patches know."""

    #: Targets of sites, and names of attributes. The form is in use where the tree fails the first of them.
    #: One that only adds a name has none, and is in use wherever the tree has it.
    stands_for: list[str]
    has: tuple[Site, ...]
    #: By target. Each takes the place of the seam's own wrapper, if there is one.
    wrappings: dict[str, Wrapping] = field(default_factory=dict)
    #: What to set on upstream's classes, by target, and in the module `names`.
    attributes: dict[str, object] = field(default_factory=dict)
    aliases: dict[str, object] = field(default_factory=dict)

    def wraps(self, target: str) -> Callable[[Wrapper], Wrapper]:
        def declare(wrapper: Wrapper) -> Wrapper:
            self.wrappings[target] = Wrapping(Site(target), wrapper, plain=False)
            return wrapper

        return declare

    def adds(self, target: str, value: object) -> None:
        if isinstance(value, property) and value.fset is None:  # a newer class may assign it the same value
            value = value.setter(lambda *_: None)
        self.attributes[target] = value

    def names(self, name: str) -> Callable[[object], None]:
        return lambda value: self.aliases.update({name: value})


class Forms(list[Form]):
    def add(self, stands_for: list[str], *has: Site) -> Form:
        self.append(form := Form(stands_for, has))
        return form

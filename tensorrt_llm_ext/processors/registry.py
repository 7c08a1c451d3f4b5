"""The processors that a server's clients may name."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

from .automata import StateMachine, is_table
from .boost import Boost
from .choice import Choice
from .grammars import Grammar, JsonSchema, Regex
from .plan import as_recipe
from .protocol import UserProcessor
from .rule import Context, Recipe, Rule
from .sharing import Shared
from .tokens import Allow, Ban, Bias, Prefix

Entry = str | Sequence[int]

#: Of a client's item, in characters or token ids. A trie is built a level at a time.
MAX_ITEM_LENGTH = 4096


def _check_lengths(items: Sequence[Entry]) -> None:
    longest = max((len(item) for item in items if isinstance(item, (str, list))), default=0)
    if longest > MAX_ITEM_LENGTH:
        raise ValueError(
            f"an item has {longest:,} characters or token ids, and the limit is {MAX_ITEM_LENGTH:,}"
        )


def _choice(choices: list[Entry], renormalize: bool = True) -> Choice:
    if not (isinstance(choices, list) and isinstance(renormalize, bool)):
        raise TypeError("choices must be a list, and renormalize true or false")
    _check_lengths(choices)
    return Choice(choices, renormalize=renormalize)


def _bias(biases: Mapping[str, float] | Sequence[float]) -> Bias:
    """JSON's keys are strings."""
    return Bias({int(key): bias for key, bias in biases.items()} if isinstance(biases, Mapping) else biases)


def _state_machine(
    transitions: Mapping[str, Mapping[str, object]], start: object = None, accept: list[object] | None = None
) -> StateMachine:
    if not is_table(transitions):
        raise TypeError("transitions must be {state: {token id: next state}}")
    table: dict[Hashable, Mapping[int, Hashable]] = {
        state: {int(token): str(target) for token, target in edges.items()}
        for state, edges in transitions.items()
    }
    accepted = list(map(str, accept)) if isinstance(accept, list) else accept
    return StateMachine(table, None if start is None else str(start), accepted)


_BUILT_IN = (Allow, Ban, Boost, Grammar, JsonSchema, Prefix, Regex)
#: By name: what makes a processor from a request's arguments, or the processor itself.
_named: dict[str, Callable[..., object] | Recipe] = {kind.__name__: kind for kind in _BUILT_IN}
_named |= {"Bias": _bias, "Choice": _choice, "StateMachine": _state_machine}
_changeable: set[str] = set()
_changing = threading.Lock()


def register(name: str, processor: object, *, changeable: bool = False) -> None:
    """Lets a server's clients use `processor` under `name`.

    A class is called with each request's `args`. An object takes none, and serves every request. A `Choice`
    is also a catalogue, whose items clients may add and remove if it is `changeable`.
    """
    if not (isinstance(name, str) and name):
        raise ValueError(f"A processor's name must be a string that is not empty, got {name!r}")
    if name in _named:
        raise ValueError(f"A processor named {name!r} is registered already")
    if changeable and not isinstance(processor, Choice):
        raise TypeError(f"Only a Choice can be changeable, and {name!r} is a {type(processor).__name__}")
    entry = processor if isinstance(processor, type) else as_recipe(processor)
    _named[name] = _Resident(entry) if isinstance(entry, UserProcessor) else entry
    if changeable:
        _changeable.add(name)


def signatures() -> dict[str, str]:
    """The arguments that each name takes."""
    return {name: _signature(entry) for name, entry in sorted(_named.items())}


def make(name: str, args: Mapping[str, object]) -> Recipe:
    """Raises `ValueError`, with what there is, for an unknown name or a bad argument."""
    if (entry := _named.get(name)) is None:
        listed = ", ".join(f"{known}{takes}" for known, takes in signatures().items())
        raise ValueError(f"No logits processor is named {name!r:.80}. There are: {listed}")
    if isinstance(entry, Recipe):
        if args:
            raise ValueError(f"The logits processor {name} takes no args, got {', '.join(args)}")
        return entry
    try:
        return as_recipe(entry(**args))
    except Exception as error:
        raise ValueError(f"Bad args for the logits processor {name}{_signature(entry)}: {error}") from error


def objects() -> dict[str, Recipe]:
    """Those that serve every request, by name."""
    return {name: entry for name, entry in sorted(_named.items()) if isinstance(entry, Recipe)}


def catalogues() -> dict[str, Choice]:
    return {name: entry for name, entry in objects().items() if isinstance(entry, Choice)}


def catalogue(name: str) -> Choice:
    if not isinstance(entry := _named.get(name), Choice):
        raise ValueError(
            f"No catalogue is named {name!r:.80}. There are: {', '.join(catalogues()) or 'none'}"
        )
    return entry


def is_changeable(name: str) -> bool:
    return name in _changeable


def change(name: str, add: Sequence[Entry], remove: Sequence[Entry], tokenizer: object) -> Choice:
    """Removes, then adds: all of it or nothing. Requests in flight keep the catalogue that they have."""
    _check_lengths(add)
    with _changing:
        after = catalogue(name).tokenized(tokenizer).without(remove).including(add)
        after = after.tokenized(tokenizer, f"The change would leave the catalogue {name} with no item")
        after.catalogue = after.catalogue.merged()  # or the next request with exclusions would wait for it
        _named[name] = after
    return after


def _signature(entry: Callable[..., object] | Recipe) -> str:
    parameters = () if isinstance(entry, Recipe) else inspect.signature(entry).parameters.values()
    names = (each.name if each.default is each.empty else f"[{each.name}]" for each in parameters)
    return f"({', '.join(names)})"


class _Resident(Recipe):
    """An operator's `Processor`, which reaches each rank once, however large it is."""

    runs_user_code = True

    def __init__(self, recipe: Recipe) -> None:
        self._name, self.scores, self._recipe = recipe.name, recipe.scores, Shared(recipe)

    @property
    def name(self) -> str:
        return self._name

    def bind(self, context: Context) -> Rule:
        return self._recipe.value.bind(context)

"""Chooses a library for a constraint, and keeps what has been compiled for a tokenizer."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import re
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..telemetry import logger
from ..vocabulary import Vocabulary
from . import layouts, schemas
from .json_states import JsonStates, json_states
from .libraries import SCHEMAS, Lexicon, Library, Matcher, Program, Reach, Source, Syntax
from .masks import Masks
from .regex_states import RegexStates
from .trial import Trials

_KEPT = 64
#: Loaded, a program takes many times its size.
_KEPT_LARGE, _LARGE_BYTES = 8, 1 << 20
#: Clients retry, but a limit on time may have been met only because the machine was busy.
_REFUSALS_LAST_S = 60
#: Each takes all that it starts on, closed or not, so that a search is linear.
_STRING, _CLASS = r'"((?:[^"\\]|\\.)*)', r"\[((?:[^]\\]|\\.)*)"
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\(x[89a-fA-F]|u(?!00[0-7])|U(?!000000[0-7]))")


class Spec(NamedTuple):
    syntax: Syntax
    text: str
    #: The engine's `guided_decoding_backend`, where the constraint is to mean what it means to that.
    backend: str | None = None


class Loaded(NamedTuple):
    #: At the grammar's start.
    start: Matcher
    reach: Reach
    regex_states: RegexStates | None
    json_states: JsonStates | None
    #: Whether it is JSON with a choice of white space.
    has_layouts: bool


class Compiler:
    """Any thread may compile and load."""

    def __init__(self, tokenizer: Any) -> None:
        vocabulary = Vocabulary(tokenizer)
        pieces, end_id = vocabulary.pieces, tokenizer.eos_token_id
        if end_id is None:  # the libraries need one; the request's own takes its place in the masks
            pieces, end_id = [*pieces, b"<end>"], len(pieces)
        added = frozenset(i for i in tokenizer.added_tokens_decoder if i < len(pieces))
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self.lexicon = Lexicon(
            pieces, added, vocabulary.special_ids, end_id, backend.to_str() if backend else None
        )
        self.masks = Masks()
        self._longest_token = max(map(len, pieces))
        self.alike_tokens: list[layouts.Alike] = []
        self._small, self._large = (functools.lru_cache(count)(self._load) for count in (_KEPT, _KEPT_LARGE))
        self._trials = Trials(self.lexicon)
        self._lock = threading.Lock()
        #: The most recently used last. A refusal is its reason and its time.
        self._outcomes: dict[Spec, Future[Program | tuple[str, float]]] = {}

    def program(self, spec: Spec) -> Program:
        """Waits for the trial, unless it is known. Raises `ValueError` with the reason for a refusal."""
        with self._lock:
            future = self._outcomes.pop(spec, None)
            is_new = future is None or _has_expired(future)
            future = self._outcomes[spec] = Future() if future is None or is_new else future
            if len(self._outcomes) > _KEPT:
                del self._outcomes[next(iter(self._outcomes))]
        if is_new:
            try:
                future.set_result(self._compile(spec))
            except ValueError as error:
                future.set_result((str(error), time.monotonic()))
            except BaseException as error:
                future.set_result((f"its trial was cut short by {error!r}", -_REFUSALS_LAST_S))
                raise
        if isinstance(outcome := future.result(), Program):
            return outcome
        raise ValueError(outcome[0])

    def load(self, spec: Spec, program: Program, reach: Reach) -> Loaded:
        return (self._large if len(program.code) > _LARGE_BYTES else self._small)(spec, program, reach)

    def _load(self, spec: Spec, program: Program, reach: Reach) -> Loaded:
        # xgrammar shares masks among states by itself, and reads a pattern in its own way.
        has_states = (spec.syntax, program.library) == ("regex", "llguidance")
        if (has_layouts := spec.syntax in ("json", "any json")) and not self.alike_tokens:
            self.alike_tokens = layouts.alike_tokens(self.lexicon.pieces)
        start = self.lexicon.load(program, reach)
        states = RegexStates(spec.text, self._longest_token) if has_states else None
        return Loaded(start, reach, states, json_states(spec.syntax, spec.text, program.library), has_layouts)

    def _compile(self, spec: Spec) -> Program:
        is_strict = spec.syntax in SCHEMAS and schemas.is_strict(spec.text)
        # Only llguidance says what it leaves out.
        wanted: tuple[Library, ...] = ("llguidance",) if is_strict else _libraries(spec)
        sources = [Source(name, spec.syntax, spec.text) for name in wanted if importlib.util.find_spec(name)]
        if not sources:
            raise ValueError(f"it needs {wanted[0]}: pip install {wanted[0]}")
        try:
            source, program = self._trials.first_that_compiles(sources)
        except ValueError as error:
            raise ValueError(f"it does not compile: {error}") from None
        if program.unenforced:
            fault = f"{source.library} can't enforce {program.unenforced}"
            if is_strict:
                raise ValueError(f"{fault}, and the schema is strict")
            logger.warning('In a JSON schema, %s. With "%s": true it is refused.', fault, schemas.STRICT)
        is_converted = (spec.syntax, source.library) == ("ebnf", "llguidance")
        if source.library != wanted[0] or is_converted:
            greedy = " There a rule without recursion is greedy, so some texts may be out of reach."
            logger.warning(
                "%s is missing or can't serve a constraint, which runs on %s instead.%s",
                *("xgrammar" if is_converted else wanted[0], source.library, greedy if is_converted else ""),
            )
        return program


def _has_expired(future: Future[Program | tuple[str, float]]) -> bool:
    if not future.done() or isinstance(outcome := future.result(), Program):
        return False
    return time.monotonic() - outcome[1] > _REFUSALS_LAST_S


def _libraries(spec: Spec) -> tuple[Library, ...]:
    """In the order in which they are tried. The beam width has no say in it."""
    if spec.syntax == "structural tag":
        return ("xgrammar",)
    if spec.syntax == "ebnf" or spec.backend == "xgrammar":
        return ("llguidance", "xgrammar") if _has_class_beyond_ascii(spec) else ("xgrammar", "llguidance")
    if spec.syntax in ("lark", "regex"):
        return ("llguidance",)
    return "llguidance", "xgrammar"


def _has_class_beyond_ascii(spec: Spec) -> bool:
    """xgrammar overlooks such characters: to it `[éè]` matches nothing, and `[^éè]` everything."""
    if spec.syntax == "ebnf":
        classes = [found for _, found in re.findall(rf'{_STRING}"?|#.*|{_CLASS}', spec.text)]
    else:
        patterns = (
            re.findall(rf'"pattern"\s*:\s*{_STRING}', spec.text) if spec.syntax in SCHEMAS else [spec.text]
        )
        classes = [found for pattern in patterns for found in re.findall(rf"\\.|{_CLASS}", pattern)]
    return any(map(_BEYOND_ASCII.search, classes))


_compilers: weakref.WeakKeyDictionary[Any, Compiler] = weakref.WeakKeyDictionary()
atexit.register(_compilers.clear)  # xgrammar reports each of its objects that outlives it


def compiler_for(tokenizer: Any) -> Compiler:
    """`tokenizer` is a Hugging Face one."""
    if not hasattr(tokenizer, "get_vocab"):
        found = "none" if tokenizer is None else f"a {type(tokenizer).__name__}"
        raise ValueError(f"grammars need a tokenizer from Hugging Face, and the engine has {found}")
    return _compilers.get(tokenizer) or _compilers.setdefault(tokenizer, Compiler(tokenizer))

"""Large objects that requests refer to, rather than carry.

The caller's process writes one into an anonymous file in memory, which the ranks of its machine map. The
file has no name to clean up: it goes with its last holder, however that process ends. `courier` takes it to
the other machines.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar, cast

from ..telemetry import warn_once

Value = TypeVar("Value")

#: Each takes a file descriptor here, and two and a thread on a rank. Further objects travel whole.
MAX_FILES = 128
_ALIGNMENT = 64
_OFFSET_BYTES = 8

_referring: ContextVar[list[Reference[object]] | None] = ContextVar("referring", default=None)
_files: weakref.WeakSet[_File] = weakref.WeakSet()
_contents: weakref.WeakValueDictionary[str, Contents] = weakref.WeakValueDictionary()


class Shared(Generic[Value]):
    """Holds a large part of a processor, such as a second model, as `value`. It reaches each rank once.

    The ranks get it as it was at its first request, and keep it for as long as this object lives.
    """

    def __init__(self, value: Value) -> None:
        self._value = value
        self._reference: Reference[Value] | None = None

    @property
    def value(self) -> Value:
        return self._value

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        if (made := _referring.get()) is not None:
            self._reference = self._reference or publish(self._value)
            if self._reference:
                made.append(cast("Reference[object]", self._reference))
                return self._reference.__reduce__()
        return Shared, (self._value,)

    def __deepcopy__(self, memo: dict[int, object]) -> Shared[Value]:
        return self


@contextlib.contextmanager
def referring(wanted: bool = True) -> Iterator[list[Reference[object]]]:
    """In here a `Shared` pickles as a reference. The pickle is good while those in the list are held."""
    made: list[Reference[object]] = []
    token = _referring.set(made if wanted else None)
    try:
        yield made
    finally:
        _referring.reset(token)


class Address(NamedTuple):
    path: str
    #: Never used twice, as a process id and a descriptor are.
    name: str


class Reference(Shared[Value]):
    """Keeps the file in the process that wrote it, and its contents in any other."""

    def __init__(self, address: Address, file: _File | None = None) -> None:
        self.address, self._file = address, file
        self._contents: Contents | None = None
        if file is None:
            with contextlib.suppress(OSError):  # an error while unpickling would end the engine
                self.contents()

    @property
    def value(self) -> Value:
        return cast("Value", self.contents().value())

    def contents(self) -> Contents:
        """Raises `OSError` if this process neither has them nor can map the file."""
        name = self.address.name
        self._contents = _contents.get(name) or _contents.setdefault(name, Mapped(self.address))
        return self._contents

    def adopt(self, memory: memoryview) -> None:
        """Takes a copy of the file, for all of this process's references to it."""
        self._contents = _contents[self.address.name] = Contents(memory)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return Reference, (self.address,)


def publish(value: Value) -> Reference[Value] | None:
    """None where it has to travel whole."""
    if len(_files) >= MAX_FILES:
        return None
    arrays: list[pickle.PickleBuffer] = []
    with referring(False):
        pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    try:
        file = _File([memoryview(pickled), *(array.raw() for array in arrays)])
    except OSError as error:
        warn_once(f"Large objects travel with each request, since no file in memory can be made: {error}")
        return None
    return Reference(file.address, file)


class _File:
    """Its parts, then the pickled list of their spans, then where that list starts.

    It is locked until it is closed, which is how the ranks learn that its holder has let go.
    """

    def __init__(self, parts: list[memoryview]) -> None:
        import fcntl

        name, spans = uuid.uuid4().hex, []
        descriptor = os.memfd_create(name)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with open(descriptor, "wb", closefd=False) as file:
            for part in parts:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.tell() + file.write(part)))
            file.write(pickle.dumps(spans) + file.tell().to_bytes(_OFFSET_BYTES, "little"))
        self.address = Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)
        _files.add(self)


class Contents:
    """The bytes of a file, and the object that they hold."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._loaded: list[object] = []
        # Not `cached_property`: before Python 3.12, all of its objects would wait for a slow one.
        self._loading = threading.Lock()

    def value(self) -> object:
        with self._loading:
            self._loaded = self._loaded or [self._load()]
        return self._loaded[0]

    def _load(self) -> object:
        """Its NumPy arrays lie in `memory`, so the ranks that map a file hold one copy of them."""
        spans = pickle.loads(self.memory[int.from_bytes(self.memory[-_OFFSET_BYTES:], "little") :])
        pickled, *arrays = (self.memory[start:stop] for start, stop in spans)
        return pickle.loads(pickled, buffers=arrays)


class Mapped(Contents):
    def __init__(self, address: Address) -> None:
        _check_name(address.path, address)
        self._descriptor = os.open(address.path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        _check_name(f"/proc/self/fd/{self._descriptor}", address)  # it may have been closed meanwhile
        super().__init__(memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)))

    def _load(self) -> object:
        value = super()._load()
        self.stay_while_held()
        return value

    def stay_while_held(self, then: Callable[[], None] = lambda: None) -> None:
        """A thread keeps this object until the process that wrote the file lets go."""
        import fcntl

        def wait() -> None:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
            then()

        threading.Thread(target=wait, name="shared object", daemon=True).start()


def _check_name(path: str, address: Address) -> None:
    if address.name not in os.readlink(path):
        raise FileNotFoundError(f"the process that submitted the request no longer holds {address.path}")

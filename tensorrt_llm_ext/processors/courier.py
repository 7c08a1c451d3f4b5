"""Gets a shared object ready on every rank that samples, before a request for it reaches the engine's loop.

The first rank, which can map the caller's files, tells a thread on each of the others. One that can't map the
file asks for its bytes, and keeps them until the caller lets go.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Protocol, cast

import numpy as np

from .sharing import Address, Mapped, Reference

#: Apart from the engine's own tags.
_NOTE_TAG, _BYTES_TAG = 31_998, 31_997
#: A message this small is sent without waiting for its receiver.
_NOTE_BYTES = 200
#: MPI counts a message's bytes in 32 bits.
_CHUNK_BYTES = 2**26
#: A thread that waited inside MPI would spin, so it looks for notes: often at first, and then less so.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.05


class Ranks(Protocol):
    """An MPI communicator."""

    def Iprobe(self, *, source: int, tag: int) -> bool: ...
    def Recv(self, buffer: bytearray | memoryview, *, source: int, tag: int) -> None: ...
    def Send(self, buffer: bytes | memoryview, dest: int, tag: int) -> None: ...


class Courier:
    """One rank's end. `ended` is set when its engine has."""

    def __init__(self, ranks: Ranks, sampling: Iterable[int], ended: threading.Event) -> None:
        self._ranks, self._ended = ranks, ended
        self._others = set(sampling) - {0}
        #: Those that have not yet shown that they can map a file.
        self._far = set(self._others)
        #: The names of the files that the others have.
        self._delivered: set[str] = set()
        self._delivering = threading.Lock()

    def deliver(self, reference: Reference[object], loads_slowly: bool) -> None:
        """On the first rank. It returns once the others are ready, and raises `ValueError` if one can't be.

        An object that loads at once is left to the ranks that can map it.
        """
        path, name = reference.address
        with self._delivering:
            waiting = set(self._others if loads_slowly else self._far)
            if name in self._delivered or not waiting:
                return
            file, copied, faults = cast("Mapped", reference.contents()), set(), []
            for rank in waiting:
                self._tell(rank, f"load {name} {path} {len(file.memory)}")
            while waiting:
                if (heard := self._hear(waiting)) is None:
                    raise ValueError("The engine has stopped")
                rank, note = heard
                if note == "send":
                    copied.add(rank)
                    for chunk in _chunks(file.memory):
                        self._ranks.Send(chunk, rank, _BYTES_TAG)
                    continue
                waiting.remove(rank)
                if note != "ready":
                    faults.append(f"Rank {rank} can't load a shared object: {note}")
                elif rank in copied:
                    self._far.add(rank)
                else:
                    self._far.discard(rank)
            if faults:
                self._recall(name, copied)
                raise ValueError(min(faults))
            self._delivered.add(name)
            file.stay_while_held(then=functools.partial(self._recall, name, copied))

    def _recall(self, name: str, copied: set[int]) -> None:
        self._delivered.discard(name)
        for rank in () if self._ended.is_set() else copied:
            self._tell(rank, f"drop {name}")

    def receive(self) -> None:
        """On each other rank that samples, in a thread, for as long as the engine lives."""
        copies: dict[str, Reference[object]] = {}
        while heard := self._hear([0]):
            verb, name, *place = heard[1].split()
            if verb == "drop":
                copies.pop(name, None)
                continue
            try:
                copies |= self._load(Address(place[0], name), int(place[1]))
            except BaseException as error:  # it has run the user's code, and the first rank waits
                self._tell(0, f"{type(error).__name__}: {error}")
            else:
                self._tell(0, "ready")

    def _load(self, address: Address, size: int) -> dict[str, Reference[object]]:
        """Returns it by its name if it is a copy, which nothing else keeps."""
        reference, copies = Reference[object](address), {}
        try:
            reference.contents()
        except OSError:
            memory = np.empty(size, dtype=np.uint8).data  # a bytearray would be zeroed under the GIL
            self._tell(0, "send")
            for chunk in _chunks(memory):
                self._ranks.Recv(chunk, source=0, tag=_BYTES_TAG)
            reference.adopt(memory)
            copies[address.name] = reference
        reference.contents().value()
        return copies

    def _tell(self, rank: int, note: str) -> None:
        self._ranks.Send(note.encode(errors="replace")[:_NOTE_BYTES], rank, _NOTE_TAG)

    def _hear(self, ranks: Iterable[int]) -> tuple[int, str] | None:
        """The next note from one of these. None once the engine has ended."""
        pause = _FIRST_PAUSE_S
        while not self._ended.wait(pause):
            for rank in ranks:
                if self._ranks.Iprobe(source=rank, tag=_NOTE_TAG):
                    self._ranks.Recv(note := bytearray(_NOTE_BYTES), source=rank, tag=_NOTE_TAG)
                    return rank, note.decode(errors="ignore").rstrip("\0")
            pause = min(1.25 * pause, _LONGEST_PAUSE_S)
        return None


def _chunks(memory: memoryview) -> list[memoryview]:
    return [memory[start : start + _CHUNK_BYTES] for start in range(0, len(memory), _CHUNK_BYTES)]

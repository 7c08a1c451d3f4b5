"""What nanobind does to a value that crosses into C++, and a base for classes that only hold values."""

import copy
import operator
import struct


def integer(value, low=-(2**31), high=2**31):
    number = operator.index(value)
    if not low <= number < high:
        raise TypeError(f"incompatible function arguments: {number} does not fit the native integer")
    return number


def unsigned64(value):
    return integer(value, 0, 2**64)


def integers(values):
    return [integer(value) for value in values]


def integer_rows(rows):
    return [integers(row) for row in rows]


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def optional(convert, value):
    return None if value is None else convert(value)


def copied(value):
    """A C++ vector reaches Python as a new list each time."""
    if not isinstance(value, list):
        return value
    return [copied(item) for item in value] if value and isinstance(value[0], list) else value[:]


class Struct:
    """Holds `__fields__` (name: default, in the constructor's order) and takes no other attribute."""

    __slots__ = ("__values__",)
    __fields__ = {}  # noqa: RUF012
    __converters__ = {}  # noqa: RUF012
    __unbound__ = frozenset()  # the fields that the tree in use lacks

    def __init_subclass__(cls):
        # Upstream finds the fields with dir(), so each is a property and all else has a dunder name.
        for name in cls.__fields__:
            setattr(cls, name, _field(name))

    def __init__(self, *args, **kwargs):
        known = kwargs.keys() <= self.__fields__.keys() and self.__unbound__.isdisjoint(kwargs)
        if len(args) > len(self.__fields__) or not known:
            raise TypeError(f"{type(self).__name__}(): incompatible function arguments: {sorted(kwargs)}")
        self.__values__ = {}
        for name, value in {
            **self.__fields__,
            **dict(zip(self.__fields__, args, strict=False)),
            **kwargs,
        }.items():
            self.__store__(name, value)

    def __store__(self, name, value):
        if value is not None and name in self.__converters__:
            value = self.__converters__[name](value)
        self.__values__[name] = copy.copy(value) if isinstance(value, Struct) else copied(value)

    def __getstate__(self):
        return (self.__values__,)

    def __setstate__(self, state):
        self.__values__ = dict(state[0])


def _field(name):
    return property(
        lambda self: copied(self.__values__[name]), lambda self, value: self.__store__(name, value)
    )


def struct_of(name, names="", /, **defaults):
    """A Struct whose fields are `names`, which default to None, and then `defaults`."""
    return type(
        name, (Struct,), {"__slots__": (), "__fields__": {**dict.fromkeys(names.split()), **defaults}}
    )

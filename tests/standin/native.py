"""What the given tree's own C++ binds. The stand-in offers no name that the wheel lacks."""

import functools
import re
from collections import defaultdict

from . import launch

_CLASS = r'(?:class_|classh|enum_)<[^;"]*?>\s*\(\s*\w+,\s*"(\w+)"'


@functools.cache
def _folder():
    """A copy that is made of links need not have `cpp/`: it is where the links lead."""
    root = launch.source_root()
    for path in (root / "cpp", *root.iterdir(), *(root / "tensorrt_llm").iterdir()):
        for parent in path.resolve().parents[:2]:
            if (parent / "cpp/tensorrt_llm/thop").is_dir():
                return parent / "cpp/tensorrt_llm"
    raise FileNotFoundError(f"The stand-in needs upstream's cpp/ folder in {root}.")


@functools.cache
def read(file):
    """A file under cpp/tensorrt_llm/, less its comments."""
    return re.sub(r"(?<!:)//.*", "", (_folder() / file).read_text())


def has_thop_module():
    """1.0.0 has none. It is built with pybind, and its attention is a torch op."""
    return (_folder() / "nanobind/thop").is_dir()


@functools.cache
def _bindings():
    files = (_folder() / ("nanobind" if has_thop_module() else "pybind")).rglob("*.cpp")
    return "\n".join(map(read, sorted(files)))


@functools.cache
def names():
    """Every name of a module, class or function, among other words."""
    return {*re.findall(r'"(\w+)"', _bindings()), *re.findall(r"(\w+)::name\)", _bindings())}


@functools.cache
def _classes():
    text, bodies = _bindings(), defaultdict(str)
    # A class that is kept in a variable gets its members in a later statement.
    for variable, name in re.findall(rf"(\w+)\s*=\s*\w+::{_CLASS}", text):
        text = re.sub(rf"\b{variable}\s*\.(?=def|attr)", f'class_<>(m, "{name}").', text)
    parts = re.split(_CLASS, text)
    for name, body in zip(parts[1::2], parts[2::2], strict=True):
        bodies[name.removeprefix("Base").removeprefix("Generic")] += body
    return dict(bodies)


def members(name):
    """A class's attributes and its arguments' names, or None if its name is not spelled out in the C++."""
    if (body := _classes().get(name)) is None:
        return None
    patterns = r'\.(?:def\w*|value|attr)\(\s*"(\w+)"', r'arg\("(\w+)"'
    return [set(re.findall(pattern, body)) for pattern in patterns]


def schema(file, op):
    """The schema of a torch op that is defined in thop/`file`."""
    pieces = re.search(rf'"{op}\([^"]*"(?:\s*"[^"]*")*', read(f"thop/{file}"))[0]
    return "".join(re.findall(r'"([^"]*)"', pieces))


def argument_names(schema):
    arguments = schema[schema.index("(") + 1 : schema.rindex(") ->")]
    return [argument.split()[-1].partition("=")[0] for argument in arguments.split(",")]


def attention_arguments():
    if not has_thop_module():
        return argument_names(schema("attentionOp.cpp", "attention_inplace"))
    definition = re.search(r'"attention",.*?;', read("nanobind/thop/bindings.cpp"), re.DOTALL)[0]
    return re.findall(r'arg\("(\w+)"', definition)

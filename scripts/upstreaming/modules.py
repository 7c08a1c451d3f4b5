"""One of our modules as a fork has it: the definitions that can be taken from it, and what each uses."""

import ast
import functools
import importlib
import inspect
import re
import runpy
from collections.abc import Collection, Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from tensorrt_llm_ext.seams.hooks import Shaped
from tensorrt_llm_ext.seams.source import Function, SourceTree, bound_by

from .draft import first_line, lines_of
from .inline import settled

FOLDER = Path(__file__).resolve().parents[2] / "patches"
#: Modules are named relative to the package, as in "seams.schedule".
OURS = SourceTree(FOLDER.with_name("tensorrt_llm_ext"))
WORDING = runpy.run_path(str(FOLDER / "wording.py"))
#: A module, and a name in it. The name is None for the module itself.
Reference = tuple[str, str | None]


def live(module: str) -> dict[str, object]:
    """The names of a seam that has hooks or shapes. Those import without torch."""
    has_any = module.startswith("seams.") and "from .hooks import" in OURS.file(module).read_text("utf-8")
    return vars(importlib.import_module(f"tensorrt_llm_ext.{module}")) if has_any else {}


@functools.cache
def source(module: str, tree: SourceTree) -> str:
    """With upstream's own types, and with the one body of each function that fits the tree."""
    text = WORDING["MODULES"].get(module) or OURS.file(module).read_text("utf-8")
    text += WORDING["ADDED"].get(module, "")
    absent = [(pattern, "") for word, pattern in WORDING["ONLY_WITH"].items() if word not in tree.words]
    text = functools.reduce(
        lambda text, entry: re.sub(*entry, text), [*absent, *WORDING["WORDS"].items()], text
    )
    lines, values = lines_of(_without_questions(text, tree)), live(module)
    blocks = (node.body if type(node) is ast.If else [node] for node in ast.parse("".join(lines)).body)
    for node in reversed([each for block in blocks for each in block]):
        start, stop, margin = first_line(lines, node), node.end_lineno, " " * node.col_offset
        if isinstance(node, ast.ImportFrom) and re.fullmatch(r"seams\.(api|engine)", _origin(module, node)):
            for alias, name in zip(node.names, bound_by(node), strict=True):
                home, _, real = WORDING["TYPES"].get(alias.name, "typing.Any").rpartition(".")
                lines.insert(stop, f"{margin}from {home} import {real}{f' as {name}' * (real != name)}\n")
            del lines[start:stop]
        elif isinstance(node, Function) and node.decorator_list:
            owner = re.match(r"(\w+)\.otherwise|", ast.unparse(node.decorator_list[0]))[1] or node.name
            if isinstance(shaped := values.get(owner), Shaped):
                fits = shaped.fitting(tree)[1].__name__ == node.name
                lines[node.lineno - 1] = lines[node.lineno - 1].replace(node.name, owner, 1)
                del lines[start : node.decorator_list[0].end_lineno if fits else stop]
    return "".join(lines)


def _without_questions(text: str, tree: SourceTree) -> str:
    """A shape that only says yes or no leaves the branch that it chooses."""
    shapes = (
        each for each in live("seams.shapes").items() if isinstance(each[1], Shaped) and each[0] in text
    )
    bodies = {f"{name}()": inspect.getsource(shaped.fitting(tree)[1]) for name, shaped in shapes}
    answers = {
        call: "True" in body[-6:]
        for call, body in bodies.items()
        if re.search(r"    return (True|False)\n$", body)
    }
    lines, nodes = lines_of(text), ast.walk(ast.parse(text)) if answers else ()
    for node in sorted(
        (each for each in nodes if isinstance(each, (ast.If, ast.Assign, ast.Return))),
        key=lambda each: -each.lineno,
    ):
        if any(call in ast.unparse(getattr(node, "test", node)) for call in answers):
            lines[node.lineno - 1 : node.end_lineno] = [settled(node, answers)]
    return "".join(lines)


@functools.cache
class Module:
    def __init__(self, name: str, text: str) -> None:
        #: Each handler's seam, hook and name. Its decorator goes.
        self.handlers = re.findall(r"\n@PATCH\.on\((\w+)\.(\w+)\)(?=\n(?:@.*\n)*(?:async )?def (\w+))", text)
        text = re.sub(r"\n@PATCH\.on\(.*", "", text)
        self.name, self.lines, self.body = name, lines_of(text), []
        for node in ast.parse(text).body:
            is_for_types = type(node) is ast.If and ast.unparse(node.test) == "TYPE_CHECKING"
            self.body += node.body if is_for_types and not node.orelse else [node]
        #: By each name that they bind. One that binds none, such as the docstring, is under None.
        self.statements: dict[str | None, list[ast.stmt]] = {None: []}
        for statement in self.body:
            for bound in _bound(statement) or [None]:
                self.statements.setdefault(bound, []).append(statement)
        self.imports = dict(self._imported(self.body))
        self.uses = functools.cache(lambda name: list(self._uses(name)))

    def _uses(self, name: str | None) -> Iterator[Reference]:
        if name in self.imports:
            yield self.imports[name]
            return
        for statement in self.statements.get(name, ()):
            inner = dict(self._imported(ast.walk(statement)))
            yield from inner.values()
            for used, attribute in _mentions(statement):
                if used in self.statements and used not in inner:
                    yield self.name, used
                if attribute and (origin := inner.get(used) or self.imports.get(used)) and origin[1] is None:
                    yield origin[0], attribute

    def text(self, kept: Collection[str | None]) -> str:
        """The module with those definitions alone. It has all of its imports still."""
        lines = list(self.lines)
        for node in reversed(self.body):
            start, names = first_line(self.lines, node), _bound(node)
            if names == ["__all__"]:
                exported = [each.value for each in node.value.elts if each.value in kept]
                lines[start : node.end_lineno] = [f"__all__ = {exported}\n" * bool(exported)]
            elif names and not isinstance(node, (ast.Import, ast.ImportFrom)) and not {*names} & {*kept}:
                lines[start : node.end_lineno] = ["    pass\n" * bool(node.col_offset)]
        return "".join(lines)

    def _imported(self, nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Reference]]:
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level:
                for alias, name in zip(node.names, bound_by(node), strict=True):
                    yield name, reference(_origin(self.name, node), alias.name)


def reference(module: str, name: str) -> Reference:
    inner = f"{module}.{name}".lstrip(".")
    return (inner, None) if OURS.file(inner) else (module, name)


def _origin(module: str, node: ast.ImportFrom) -> str:
    package = module if OURS.file(module).stem == "__init__" else module.rpartition(".")[0]
    return resolve_name("." * node.level + (node.module or ""), f"_.{package}".rstrip("."))[2:]


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.If, ast.Try)):
        return [name for inner in (*node.body, *node.orelse) for name in _bound(inner)]
    return [name.partition(".")[0] for name in bound_by(node)]


def _mentions(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    """The names under `node`, each with the attribute that is read from it, but for functions' parameters."""
    if isinstance(owner := node.value if isinstance(node, ast.Attribute) else node, ast.Name):
        yield owner.id, getattr(node, "attr", None)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # a quoted type
        yield from re.findall(r"(?:^|\[)(\w+(?=\.[A-Z])|[A-Z][a-z]\w*)\.?(\w*)(?=$|\[|]| \|)", node.value)
    is_function = isinstance(node, Function)
    own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} if is_function else ()
    for child in ast.iter_child_nodes(node):
        hidden = own if isinstance(child, ast.stmt) else ()
        yield from (found for found in _mentions(child) if found[0] not in hidden)

"""What `patches/<name>/edits.py` is written in. Edits name upstream's symbols and hold only our lines.

A target is "module:Class.member", as for a seam. In the code of an edit, `serving.<module>` is
`tensorrt_llm_ext/trtllm/<module>.py`, which is then added to the fork with all that it imports.
"""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorrt_llm_ext.overlay.source import Function, bound_by, names_in

from . import package
from .draft import Draft, StagingError, first_line

#: Ends the name under which upstream's files import a patch's decorators.
DECORATORS_SUFFIX = "_decorators"


@dataclass(frozen=True)
class Anchor:
    """Picks out one statement of a function."""

    description: str
    matches: Callable[[ast.stmt], bool]
    #: Whether the last of several will do.
    last: bool = False


def condition(*names: str) -> Anchor:
    """The whole `if` statement whose test names all of `names`."""
    return Anchor(
        f"the test of {' and '.join(names)}",
        lambda statement: isinstance(statement, ast.If) and set(names) <= names_in(statement.test),
    )


LAST_RETURN = Anchor("the last return", lambda statement: isinstance(statement, ast.Return), last=True)


@dataclass(frozen=True)
class Edit:
    target: str

    def apply(self, draft: Draft) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Prepend(Edit):
    """Puts `code` at the start of a function, after its docstring."""

    code: str

    def apply(self, draft: Draft) -> None:
        module, owner = draft.definition(self.target)
        first = owner.body[0]
        line = first.end_lineno if ast.get_docstring(owner) else _above_comments(draft, module, first)
        _insert(draft, self.target, line, line, self.code, first.col_offset)


@dataclass(frozen=True)
class Append(Edit):
    """Puts `code` at the end of a function that has no `return`."""

    code: str

    def apply(self, draft: Draft) -> None:
        _, owner = draft.definition(self.target)
        if any(_own_returns(owner)):
            raise StagingError(f"missing anchor: the one end of {self.target}, which can return early")
        _insert(draft, self.target, owner.end_lineno, owner.end_lineno, self.code, owner.body[0].col_offset)


@dataclass(frozen=True)
class _Anchored(Edit):
    anchor: Anchor
    code: str

    def _statement(self, draft: Draft) -> tuple[str, ast.stmt]:
        module, owner = draft.definition(self.target)
        statements = (node for node in ast.walk(owner) if isinstance(node, ast.stmt) and node is not owner)
        found = sorted(filter(self.anchor.matches, statements), key=lambda node: node.lineno)
        if not found:
            raise StagingError(f"missing anchor: {self.anchor.description} in {self.target}")
        if len(found) > 1 and not self.anchor.last:
            raise StagingError(f"ambiguous anchor: {self.anchor.description} in {self.target}")
        return module, found[-1]


class Before(_Anchored):
    def apply(self, draft: Draft) -> None:
        module, statement = self._statement(draft)
        line = _above_comments(draft, module, statement)
        _insert(draft, self.target, line, line, self.code, statement.col_offset)


class After(_Anchored):
    def apply(self, draft: Draft) -> None:
        _, statement = self._statement(draft)
        _insert(
            draft, self.target, statement.end_lineno, statement.end_lineno, self.code, statement.col_offset
        )


class AlsoRequire(_Anchored):
    """Adds `and <code>` to the test of an `if` statement."""

    def apply(self, draft: Draft) -> None:
        module, statement = self._statement(draft)
        test, margin = statement.test, " " * statement.col_offset
        if test.lineno != test.end_lineno or isinstance(test, ast.BoolOp):
            raise StagingError(f"missing anchor: {self.anchor.description} in {self.target}, as a plain test")
        extra = textwrap.indent(f"and {textwrap.dedent(self.code).strip()}", margin + " " * 8)
        line = draft.lines(module)[test.lineno - 1].encode()  # offsets count bytes
        old = line[test.col_offset : test.end_col_offset].decode()
        start = line[: test.col_offset].decode()
        draft.splice(module, test.lineno - 1, test.lineno, f"{start}({old}\n{extra}):\n")


@dataclass(frozen=True)
class Returning(Edit):
    """Runs `code` on the result of a function that returns in one place. `code` has it as `variable`."""

    variable: str
    code: str

    def apply(self, draft: Draft) -> None:
        module, owner = draft.definition(self.target)
        if len(returns := list(_own_returns(owner))) != 1 or returns[0] is not owner.body[-1]:
            raise StagingError(f"missing anchor: the one return of {self.target}")
        (statement,) = returns
        if getattr(statement.value, "id", "") != self.variable:
            first, *rest = draft.lines(module)[statement.lineno - 1 : statement.end_lineno]
            shift = 0 if first.rstrip().endswith("(") else len(f"{self.variable} =") - len("return")
            text = first.replace("return", f"{self.variable} =", 1) + "".join(
                " " * shift + line for line in rest
            )
            text = f"{text.rstrip()}\n{' ' * statement.col_offset}return {self.variable}\n"
            draft.splice(module, statement.lineno - 1, statement.end_lineno, text.replace("\r", ""))
        Before(self.target, LAST_RETURN, self.code).apply(draft)


@dataclass(frozen=True)
class Import(Edit):
    """Adds an import statement to the module that defines the target."""

    statement: str

    def apply(self, draft: Draft) -> None:
        package.import_into(draft, draft.definition(self.target)[0], self.statement)


@dataclass(frozen=True)
class Include(Edit):
    """Copies our function "trtllm.module:function" to just above a top-level definition."""

    ours: str

    def apply(self, draft: Draft) -> None:
        module, neighbour = draft.definition(self.target)
        definitions, imports = package.excerpt(self.ours)
        line = _above_comments(draft, module, neighbour)
        draft.splice(module, line, line, f"{definitions}\n\n\n")
        for statement in imports:
            package.import_into(draft, module, statement)


@dataclass(frozen=True)
class InPlace:
    """Edits that do the work of one of a patch's wrappers. Any other wrapper is staged as a decorator."""

    wrapper: str
    #: The wrapper's fingerprint when the edits were last checked against it. Staging prints the current one.
    pin: str
    edits: list[Edit]
    #: Targets that the edits' code reads. In a tree that lacks one, the wrapper is a decorator after all.
    needs: tuple[str, ...] = ()
    #: Wrappers stack in the order of their patches, and an edit would run inside an earlier patch's
    #: decorator. So the wrapper then becomes a decorator too, unless the order makes no difference.
    in_any_order: bool = False


def decorate(draft: Draft, target: str, decorator: str) -> str:
    """Makes `decorator` the outermost one that sees a plain function. Returns the module that it edited."""
    module, function = draft.definition(target)
    binders = ("staticmethod", "classmethod", "property", "override", "abstractmethod")
    inner = [node for node in function.decorator_list if ast.unparse(node) not in binders]
    line = (inner[0] if inner else function).lineno - 1
    draft.splice(module, line, line, f"{' ' * function.col_offset}@{decorator}\n")
    return module


def is_decorated(draft: Draft, target: str) -> bool:
    return any(DECORATORS_SUFFIX in ast.unparse(node) for node in draft.definition(target)[1].decorator_list)


def _insert(draft: Draft, target: str, start: int, stop: int, code: str, indent: int) -> None:
    module, owner = draft.definition(target)
    code = textwrap.dedent(code).removeprefix("\n").rstrip(" ")
    parsed = ast.parse(code)
    uses_serving = package.add_modules_named_in(draft, parsed)
    known = names_in(owner) | {name for node in draft.parse(module).body for name in bound_by(node)}
    if unknown := package.free_names(parsed) - known - {package.SERVING}:
        raise StagingError(f"missing anchor: {', '.join(sorted(unknown))} in {target}")
    draft.splice(module, start, stop, textwrap.indent(code.removesuffix("\n") + "\n", " " * indent))
    if uses_serving:
        draft.add_import(module, f"from {package.ROOT} import {package.SERVING}")


def _above_comments(draft: Draft, module: str, statement: ast.stmt) -> int:
    lines, index = draft.lines(module), first_line(statement) - 1
    while lines[index - 1].lstrip().startswith("#"):
        index -= 1
    return index


def _own_returns(node: ast.AST) -> Iterator[ast.Return]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, Function):
            yield from _own_returns(child)

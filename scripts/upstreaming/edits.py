"""What `patches/<name>/edits.py` is written in. Edits name upstream's symbols and hold only our lines.

A target is "module:Class.member", as for a seam.
"""

from __future__ import annotations

import ast
import builtins
import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass

from tensorrt_llm_ext.seams.source import bound_by, names_in

from .draft import Draft, StagingError, first_line


class Statement:
    """The one statement of that kind that names all of `names`. For an `if`, its test must."""

    def __init__(self, kind: type[ast.stmt], *names: str) -> None:
        self.kind, self.names = kind, names

    def within(self, draft: Draft, target: str) -> ast.stmt:
        nodes = (node for node in ast.walk(draft.definition(target)[1]) if isinstance(node, self.kind))
        found = [node for node in nodes if set(self.names) <= names_in(getattr(node, "test", node))]
        if len(found) != 1:
            problem = "ambiguous" if found else "missing"
            raise StagingError(f"{problem} anchor: {self.kind.__name__}({', '.join(self.names)}) in {target}")
        return found[0]


@dataclass(frozen=True)
class Edit:
    """Puts `code` round a statement, which stands in it as a line `...`. None is the whole target."""

    target: str
    statement: Statement | None
    code: str

    def apply(self, draft: Draft, imported: Collection[str] = ()) -> None:
        module, owner = draft.definition(self.target)
        node = self.statement.within(draft, self.target) if self.statement else owner
        code = _checked(draft, self.target, self.code, imported)
        before, margin, after = re.split(r"^( *)\.\.\.\n", code, flags=re.MULTILINE)
        start, indent = _above_comments(draft, module, node), " " * node.col_offset
        own = "".join(draft.lines(module)[start : node.end_lineno]).replace("\r", "")
        parts = ((before, indent), (own, margin), (after, indent))
        draft.splice(module, start, node.end_lineno, "".join(textwrap.indent(*part) for part in parts))


@dataclass(frozen=True)
class Prepend:
    """Puts `code` at the start of a function, after its docstring."""

    target: str
    code: str

    def apply(self, draft: Draft, imported: Collection[str] = ()) -> None:
        module, owner = draft.definition(self.target)
        first, code = owner.body[0], _checked(draft, self.target, self.code, imported)
        line = first.end_lineno if ast.get_docstring(owner) else _above_comments(draft, module, first)
        draft.splice(module, line, line, textwrap.indent(code, " " * first.col_offset))


@dataclass(frozen=True)
class Move:
    """Moves a statement to just below a later one of the same depth, under a comment."""

    target: str
    statement: Statement
    below: Statement
    comment: str

    def apply(self, draft: Draft) -> None:
        module = draft.definition(self.target)[0]
        moved, other = (each.within(draft, self.target) for each in (self.statement, self.below))
        if moved.lineno > other.lineno or moved.col_offset != other.col_offset:
            raise StagingError(f"missing anchor: the order of the statements in {self.target}")
        lines, start = draft.lines(module), _above_comments(draft, module, moved)
        comment = f"{' ' * moved.col_offset}# {self.comment}\n"
        text = [*lines[moved.end_lineno : other.end_lineno], comment, *lines[start : moved.end_lineno]]
        draft.splice(module, start, other.end_lineno, "".join(text).replace("\r", ""))


@dataclass(frozen=True)
class Needs:
    """The other edits read this target, or what `statement` imports into the target's module."""

    target: str
    statement: str = ""

    def apply(self, draft: Draft) -> None:
        module = draft.definition(self.target)[0]
        if self.statement:
            draft.add_import(module, self.statement)


def decorate(draft: Draft, target: str, decorator: str) -> None:
    """Makes `decorator` the outermost one that sees a plain function. Does nothing a second time."""
    module, node = draft.definition(target)
    if isinstance(node, ast.ImportFrom):  # only this module's calls are meant
        name, line = target.partition(":")[2], draft.imports(module)[-1].end_lineno
        draft.splice(module, line, line, f"\n{name} = {decorator}({name})\n")
    elif not isinstance(node, ast.Assign):
        binders = ("staticmethod", "classmethod", "property", "override", "abstractmethod")
        inner = [each for each in node.decorator_list if ast.unparse(each) not in binders]
        if decorator not in map(ast.unparse, inner):
            line = (inner[0] if inner else node).lineno - 1
            draft.splice(module, line, line, f"{' ' * node.col_offset}@{decorator}\n")


def _checked(draft: Draft, target: str, code: str, imported: Collection[str]) -> str:
    """`code` as whole lines. It may read only names that it binds, or that the target can see."""
    module, owner = draft.definition(target)
    code = textwrap.dedent(code).removeprefix("\n").rstrip(" ").removesuffix("\n") + "\n"
    nodes = list(ast.walk(ast.parse(code)))
    variables = [node for node in nodes if isinstance(node, ast.Name)]
    known = {*imported, *dir(builtins), *names_in(owner)}
    known |= {name for node in (*draft.parse(module).body, *nodes) for name in bound_by(node)}
    known |= {node.id for node in variables if isinstance(node.ctx, ast.Store)}
    known |= {getattr(node, "arg", None) or getattr(node, "name", None) for node in nodes}
    if unknown := {node.id for node in variables} - known:
        raise StagingError(f"missing anchor: {', '.join(sorted(unknown))} in {target}")
    return code


def _above_comments(draft: Draft, module: str, statement: ast.stmt) -> int:
    lines, index = draft.lines(module), first_line(statement) - 1
    while lines[index - 1].lstrip().startswith("#"):
        index -= 1
    return index

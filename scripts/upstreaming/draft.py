"""A checkout with edits that exist only in memory, and upstream's formatters, set as its pre-commit is."""

import ast
import builtins
import functools
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from pathlib import Path

import isort
import ruff
from yapf.yapflib.yapf_api import FormatCode

from tensorrt_llm_ext.seams.source import Site, SourceTree, bound_by, names_in

ISORT = {"line_length": 80, "known_first_party": ["tensorrt_llm"], "known_third_party": ["triton_kernels"]}
YAPF = {"based_on_style": "pep8", "column_limit": 80}
RUFF = ("--isolated", "--no-cache", "--config=line-length=100", "--target-version=py310")
RUFF += ("--config=lint.isort={known-first-party=['tensorrt_llm'],split-on-trailing-comma=false}",)
#: The text to put in place of the lines from one index up to another.
Splice = tuple[int, int, str]
#: A kind of statement, and names. It picks the one that has them all. For an `if`, its test must.
Pick = tuple[type[ast.stmt] | str, ...]
_parsed, _by_ruff = functools.lru_cache(maxsize=256)(ast.parse), {}
_by_isort = functools.cache(functools.partial(isort.code, **ISORT))


class StagingError(Exception):
    """Its message is for the user."""


class Draft(SourceTree):
    def __init__(self, package: Path, written: Mapping[Path, str | None] | None = None) -> None:
        """In `written`, None hides a file."""
        super().__init__(package)
        self.written = dict(written or {})

    def holds(self, path: Path) -> bool:
        return self.written[path] is not None if path in self.written else path.is_file()

    def read(self, path: Path) -> bytes:
        return (self.written[path] if path in self.written else path.read_text("utf-8")).encode()

    def parse(self, module: str) -> ast.Module | None:
        if module not in self._modules:
            self._modules[module] = (path := self.file(module)) and _parsed(self.read(path), str(path))
        return self._modules[module]

    def definition(self, target: str) -> tuple[str, list[str], ast.stmt]:
        """The module that defines or imports `target`, its lines, and that statement."""
        if not isinstance(node := self.find(target), ast.stmt):
            raise StagingError(f"missing anchor: {target}")
        return (module := self.home(Site(target))), lines_of(self.read(self.file(module)).decode()), node

    def splice(self, module: str, splices: Iterable[Splice], imports: Collection[str] = ()) -> None:
        lines = lines_of(self.read(self.file(module)).decode())
        head = takewhile(lambda node: not hasattr(node, "decorator_list"), self.parse(module).body)
        ends = [node.end_lineno for node in head if isinstance(node, (ast.Import, ast.ImportFrom))]
        for start, stop, text in sorted(splices, key=lambda splice: splice[:2])[::-1]:
            lines[start:stop] = [text]
        for statement in imports:  # other statements may part them into blocks, each of which is sorted alone
            is_standard = statement.split()[1].split(".")[0] in sys.stdlib_module_names
            lines[ends[0 if is_standard else -1] - 1] += statement
        lines[: ends[-1]] = [_by_isort("".join(lines[: ends[-1]]))] if imports else lines[: ends[-1]]
        self.written[self.file(module)], self._modules = "".join(lines), {}

    def need(self, target: str, *imports: str) -> None:
        """Requires the target to be there, and adds those imports to its module."""
        self.splice(self.definition(target)[0], [], [f"{statement}\n" for statement in imports])

    def edit(self, target: str, pick: Pick | None, code: str) -> None:
        """Puts `code` round a statement or the target, its line `...`, or else at the start of the body."""
        module, lines, owner = self.definition(target)
        code, node = textwrap.dedent(code).removeprefix("\n"), _picked(owner, pick) if pick else owner
        known = {name for each in self.parse(module).body for name in bound_by(each)} | names_in(owner)
        known |= {*dir(builtins), *re.findall(r"(?:def|class|as) (\w+)", code), *parameters(ast.parse(code))}
        if unknown := {*variables(tree := ast.parse(code))} - {*variables(tree, context=ast.Store)} - known:
            raise StagingError(f"missing anchor: {', '.join(sorted(unknown))} in {target}")
        start = first_line(lines, node) if "...\n" in code else start_of_body(lines, node)
        self.splice(module, around(lines, start, node.end_lineno, code + "...\n" * ("...\n" not in code)))

    def move(self, target: str, pick: Pick, below: Pick, comment: str) -> None:
        """Moves a statement to just below a later one of the same depth, under a comment."""
        module, lines, owner = self.definition(target)
        moved, other = _picked(owner, pick), _picked(owner, below)
        if moved.lineno > other.lineno or moved.col_offset != other.col_offset:
            raise StagingError(f"missing anchor: the order of the statements in {target}")
        start, stop = first_line(lines, moved), moved.end_lineno
        text = "".join([f"{' ' * moved.col_offset}# {comment}\n", *lines[start:stop]])
        self.splice(module, [(start, stop, ""), (other.end_lineno, other.end_lineno, text)])


def _picked(owner: ast.stmt, pick: Pick) -> ast.stmt:
    nodes = (node for node in ast.walk(owner) if isinstance(node, pick[0]))
    if len(found := [node for node in nodes if {*pick[1:]} <= names_in(getattr(node, "test", node))]) != 1:
        problem = "ambiguous" if found else "missing"
        raise StagingError(f"{problem} anchor: {pick[0].__name__}({', '.join(pick[1:])}) in {owner.name}")
    return found[0]


def variables(*nodes: ast.AST, context: type = ast.expr_context) -> list[str]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each.id for each in found if isinstance(getattr(each, "ctx", ast.Load()), context)]


def parameters(node: ast.AST) -> list[str]:
    return [each.arg for each in ast.walk(node) if isinstance(each, ast.arg)]


def lines_of(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)  # `splitlines` would break at a form feed too


def first_line(lines: list[str], node: ast.stmt) -> int:
    """The index of its first line, with its decorators and the comments above it."""
    index = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    while index and lines[index - 1].lstrip().startswith("#"):
        index -= 1
    return index


def start_of_body(lines: list[str], function: ast.FunctionDef) -> int:
    line = first_line(lines, function.body[0])
    return function.body[0].end_lineno if ast.get_docstring(function) else line - lines[line - 1].isspace()


def around(lines: list[str], start: int, stop: int, code: str) -> list[Splice]:
    """Puts `code` round those lines, which stand in it as a line `...`."""
    before, margin, after = re.split(r"^( *)\.\.\.\n", code, flags=re.MULTILINE)
    indent = len(re.search(r"^( *)\S", own := "".join(lines[start:stop]), re.MULTILINE)[1])
    if not margin:
        return [(start, start, by_yapf(before, indent)), (stop, stop, by_yapf(after, indent))]
    return [(start, stop, by_yapf(before + textwrap.indent(textwrap.dedent(own), margin) + after, indent))]


@functools.cache
def by_yapf(code: str, indent: int) -> str:
    """Whole statements, as they stand that far into one of upstream's files. A whole file takes seconds."""
    head = "".join(f"{' ' * depth}if 1:\n" for depth in range(0, indent, 4))
    head, inner = head.replace("if 1", "async def _()", "await " in code), code.strip("\n")
    text = inner and FormatCode(f"{head}{textwrap.indent(inner, ' ' * indent)}\n", style_config=YAPF)[0]
    return code.replace(inner, text.removeprefix(head).strip("\n"))


def by_ruff(texts: Mapping[Path, str]) -> dict[Path, str]:
    """New files, without their unused imports."""
    with tempfile.TemporaryDirectory() as folder:
        new = {text: Path(folder, f"m{at}.py") for at, text in enumerate({*texts.values()} - {*_by_ruff})}
        for text, path in new.items():
            path.write_text(f"# SPDX-License-Identifier: Apache-2.0\n{text}", "utf-8")
        fix = ("check", "--fix-only", "--select=F401,F541,I,TC005,PIE790,D209,D403")
        for command in (fix, ("format",)) if new else ():
            subprocess.run([ruff.find_ruff_bin(), *command, *RUFF, "--quiet"], cwd=folder, check=True)
        _by_ruff.update((text, path.read_text("utf-8")) for text, path in new.items())
    return {path: _by_ruff[text] for path, text in texts.items()}

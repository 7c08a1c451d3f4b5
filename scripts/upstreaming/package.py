"""Makes a fork with some features: `tensorrt_llm/decoding/`, and the calls of it in upstream's files."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tensorrt_llm_ext.overlay.needs import modules_of
from tensorrt_llm_ext.seams import names, state
from tensorrt_llm_ext.seams.hooks import Hook, Wrapping
from tensorrt_llm_ext.seams.source import STAGED_PACKAGE, Function, SourceTree, bound_by, names_in

from . import inline
from .draft import Draft, Splice, StagingError, by_ruff, first_line, parameters, start_of_body, variables
from .modules import OURS, Module, Reference, live, source

ROOT = f"tensorrt_llm.{STAGED_PACKAGE}"
_OVERLAY_ONLY = ("overlay.", "embedded.", "cli.", "verify.", "extras.", "patches.record.", "patches.trial.")


class Addition(NamedTuple):
    """To one of upstream's modules."""

    module: str
    splices: list[Splice]
    imports: set[str]
    uses: set[Reference]


_inlined: dict[tuple[object, ...], Addition] = {}


class Fork:
    def __init__(self, tree: SourceTree, features: Collection[str]) -> None:
        """`tree` decides the shapes."""
        self._tree, self._module, self._attributes = tree, functools.cache(self._read), None
        #: What each handler is, by its name in upstream's files; and those names by hook, in order.
        self._given, self._handlers, declared = {}, {}, defaultdict(list)
        for patch, name in [(each, name) for each in features for name in modules_of(each)]:
            for seam, hook, function in (module := self._module(name)).handlers:
                self._given[f"{patch}.{function}"] = name, function
                declared[live(module.imports[seam][0])[hook]].append((patch, f"{patch}.{function}"))
        for hook, handlers in declared.items():
            (twin := Hook(*hook.order)).attach(handlers)
            self._handlers[hook] = twin.handlers

    def files(self, upstream: Draft, wanted: Iterable[Reference]) -> dict[Path, str]:
        """`upstream` has the fixes in place. `wanted` is staged too, though no feature may use it."""
        found = []
        for wrapping in dict.fromkeys(each for hook in self._handlers for each in hook.wrappings):
            # Most functions are the same from one commit to the next.
            key = wrapping.site, upstream.find(wrapping.site.target), *map(self._handlers.get, wrapping.hooks)
            if not self._tree.lacks_feature(wrapping.site):
                found.append(_inlined.get(key) or _inlined.setdefault(key, self._inline(upstream, wrapping)))
        roots = {*self._given.values(), *wanted}.union(*(each.uses for each in found))
        users = [each for each in self._closure(roots) if re.match(r"patches|seams\.(?!state)", each[0])]
        text = self._code(users) + "".join(splice[2] for each in found for splice in each.splices)
        self._attributes = {*re.findall(r"[.'](\w+)", text)}
        self._module.cache_clear()
        found[:0] = self._states(upstream) if "ext" in self._attributes else ()
        fork = Draft(upstream.package, upstream.written)
        for module in {each.module for each in found}:
            _, splices, imports, _ = zip(*(each for each in found if each.module == module), strict=True)
            fork.splice(module, [one for each in splices for one in each], set().union(*imports))
        return fork.written | self._package(self._closure(roots.union(*(each.uses for each in found))))

    def own_code(self, patch: str) -> str:
        reached = self._closure(self._given.values())
        return self._code(each for each in reached if each[1] and each[0] in modules_of(patch))

    def _code(self, references: Iterable[Reference]) -> str:
        found = (self._module(each[0]).statements.get(each[1], ()) for each in sorted(references, key=str))
        return "\n".join(ast.unparse(node) for nodes in found for node in nodes if not hasattr(node, "names"))

    def _closure(self, roots: Iterable[Reference], known: Collection[Reference] = ()) -> set[Reference]:
        found, pending = set(), list(roots)
        while pending:
            module, name = reference = pending.pop()
            if f"{module}.".startswith(_OVERLAY_ONLY) or (not module and name):
                raise StagingError(f"a patch reaches tensorrt_llm_ext.{module or name}, which no fork gets")
            if reference not in found and reference not in known:
                found.add(reference)
                pending.append((module if name else module.rpartition(".")[0], None))
                pending += self._module(module).uses(name)
        return found

    def _package(self, reached: set[Reference]) -> dict[Path, str]:
        modules, texts = {module for module, _ in reached}, {}
        for module in (each for each in modules if not each.startswith(("seams", "patches"))):
            for name in self._module(module).statements:  # the core's go whole, but for what brings others
                more = self._closure([(module, name)], reached)
                reached |= more if modules.issuperset(each for each, _ in more) else set()
        for module in sorted(modules):
            kept = {name for each, name in reached if each == module}
            where = {name: site.target for name, site in names.SITES.items() if name in kept}
            kept |= {"_WHERE", "__getattr__"} if module == "seams.names" else set()
            text = self._module(module).text(kept).replace("_WHERE = {}", f"_WHERE = {where}")
            inner = sorted(each for each in self._given.values() if each[0].startswith(f"{module}."))
            if inner and module.startswith("patches."):  # a feature's folder offers all of its handlers
                text = "# ruff: noqa: E402\n" * bool(kept - {None}) + text  # its modules use what is above
                text += "".join(f"\nfrom .{each.split('.')[2]} import {name}" for each, name in inner)
                text += f"\n\n__all__ = {sorted(name for _, name in inner)}\n"
            base = self._tree.package.parent.joinpath(*_in_fork(f"{ROOT}.{module}").split("."))
            is_package = OURS.file(module).stem == "__init__"
            texts[base / "__init__.py" if is_package else base.with_suffix(".py")] = _in_fork(text)
        return by_ruff(texts)

    def _read(self, name: str) -> Module:
        """A seam's helpers call handlers directly too, and our state has only the fields that are used."""
        module, hooks = Module(name, source(name, self._tree)), self._hooks(name)
        lines = list(module.lines)
        for node in reversed(module.body):
            is_helper = hooks and isinstance(node, Function) and not node.decorator_list
            if is_helper and hooks.keys() & {*variables(*node.body)}:
                function = inline.direct(node, module.lines, hooks)
                features = {each.partition(".")[0] for each in variables(function) if each in self._given}
                function.body[:0] = [ast.parse(f"from ..patches import {each}") for each in sorted(features)]
                lines[first_line(lines, node) : node.end_lineno] = [inline.text_of(function)]
            elif name == "seams.state" and self._attributes and getattr(node, "name", "").endswith("State"):
                methods = [each for each in node.body if getattr(each, "name", "") in self._attributes]
                used = self._attributes.union(*map(names_in, methods))
                for member in reversed(node.body):
                    if bound_by(member) and used.isdisjoint(bound_by(member)):
                        lines[first_line(lines, member) : member.end_lineno] = ["    pass\n"]
        return Module(name, "".join(lines)) if lines != module.lines else module

    def _hooks(self, seam: str) -> dict[str, tuple[str, ...]]:
        hooks = (each for each in live(seam).items() if isinstance(each[1], Hook))
        return {name: self._handlers.get(hook, ()) for name, hook in hooks}

    def _inline(self, draft: Draft, wrapping: Wrapping) -> Addition:
        seam = self._module(wrapping.wrapper.__module__.partition(".")[2])
        (wrapper,) = seam.statements[wrapping.wrapper.__name__]
        wrapper = inline.direct(wrapper, seam.lines, self._hooks(seam.name))
        home, _, function = draft.definition(wrapping.site.target)
        wrapper = inline.fitted(wrapper, function) if isinstance(function, Function) else wrapper
        own = {*variables(wrapper, context=ast.Store), *parameters(wrapper), *parameters(function)}
        taken = {*variables(function), *(name for node in draft.parse(home).body for name in bound_by(node))}
        known = {name: (seam.name, name) for name in seam.statements} | seam.imports
        known |= {name: ("seams.scopes", name) for name in ("NOTHING", "nested")}
        known |= {name: (f"patches.{name.partition('.')[0]}", None) for name in self._given}
        aliases, imports, roots = {}, set(), set()
        for name in {*variables(*wrapper.body)}.difference(own).intersection(known):
            (module, member), short = known[name], name.partition(".")[0]
            if name not in seam.imports and hasattr(node := seam.statements.get(name, [None])[0], "names"):
                origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                imports.add(f"{origin}import {name}\n")
                continue
            read = [] if member else re.findall(rf"\b{name}\.(\w+)", inline.text_of(*wrapper.body))
            roots |= {(module, each) for each in (member, *read)}
            aliases[name] = (prefix := "decoding_" * (short in taken)) + name
            origin, _, member = _in_fork(f"{ROOT}.{module}.{member or ''}".rstrip(".")).rpartition(".")
            alias = f" as {prefix}{short}" if prefix + short != member else ""
            imports.add(f"from {origin} import {member}{alias}\n")
        splices = inline.splices(draft, wrapping.site, inline.renamed(wrapper, aliases))
        return Addition(home, splices, imports, roots)

    def _states(self, draft: Draft) -> Iterable[Addition]:
        """Gives `ext` to each class on which it would hold something."""
        seam = self._module("seams.state")
        for site, maker in zip(state.MAKERS, seam.statements["MAKERS"][0].value.values, strict=True):
            (module, lines, init), (name,) = draft.definition(f"{site.target}.__init__"), variables(maker)
            imports, roots = {_in_fork(f"from {ROOT}.seams.state import {name}\n")}, {("seams.state", name)}
            if not isinstance(maker, ast.Lambda):
                line, text = first_line(lines, init), f"    ext = functools.cached_property({name})\n\n"
                yield Addition(module, [(line, line, text)], {*imports, "import functools\n"}, roots)
            elif any(map(bound_by, seam.statements[name][0].body)):
                line = start_of_body(lines, init)
                yield Addition(module, [(line, line, f"        self.ext = {name}()\n")], imports, roots)


def _in_fork(text: str) -> str:
    return re.sub(r"\.seams\b", ".serving", re.sub(r"\.patches\b", ".features", text))

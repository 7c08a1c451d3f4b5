"""Reads `patches/<name>/`, and turns each patch into the contents of one commit."""

from __future__ import annotations

import re
import runpy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorrt_llm_ext.overlay import Finding, Patch, SourceTree, State
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.overlay.report import Status
from tensorrt_llm_ext.overlay.tested import fingerprint
from tensorrt_llm_ext.versions import layouts

from . import package
from .draft import Draft, StagingError
from .edits import DECORATORS_SUFFIX, InPlace, decorate, is_decorated
from .modules import OURS

FOLDER = Path(__file__).resolve().parents[2] / "patches"
TESTS = Path("tests/unittest/_torch", layouts.STAGED_PACKAGE)
_NO_USE_IN_A_FORK = Finding(State.NOT_NEEDED, "only the overlay needs it")


class Pull:
    """One patch as a pull request."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.folder = patch, FOLDER / patch.name
        if absent := [
            name for name in ("PR.md", "edits.py", "test.py") if not (self.folder / name).is_file()
        ]:
            raise StagingError(f"patches/{patch.name}/ lacks {', '.join(absent)}")
        title, _, self._description = (self.folder / "PR.md").read_text("utf-8").partition("\n")
        self.title = title.removeprefix("# ")
        self.in_place: list[InPlace] = runpy.run_path(str(self.folder / "edits.py"))["EDITS"]

    @property
    def message(self) -> str:
        # Git drops a line that starts with # whenever a message is edited.
        return self.title + "\n" + re.sub(r"^#+ (.*)", r"\1:", self._description, flags=re.MULTILINE)

    def stale(self) -> dict[str, str]:
        """The wrappers that have changed since their edits were written, with their fingerprints now."""
        now = {
            entry.wrapper: fingerprint(OURS.find(f"patches.{self.patch.name}:{entry.wrapper}"))
            for entry in self.in_place
        }
        return {
            entry.wrapper: now[entry.wrapper] for entry in self.in_place if now[entry.wrapper] != entry.pin
        }

    def apply(self, draft: Draft) -> None:
        name, stale = self.patch.name, self.stale()
        current = {
            entry.wrapper: entry.edits
            for entry in self.in_place
            if entry.wrapper not in stale and self._fits(entry, draft)
        }
        for edits in current.values():
            for edit in edits:
                edit.apply(draft)
        others = [
            (seam, wrapper.__name__)
            for seam, wrapper in self.patch.wrappers
            if wrapper.__name__ not in current
        ]
        if others:
            package.add_decorators(draft, name, {wrapper for _, wrapper in others})
        for seam, wrapper in others:
            module = decorate(draft, seam.target, f"{name}{DECORATORS_SUFFIX}.{wrapper}")
            draft.add_import(
                module, f"from {package.ROOT}.decorators import {name} as {name}{DECORATORS_SUFFIX}"
            )
        tests = {"conftest.py": FOLDER / "fixtures.py", f"test_{name}.py": self.folder / "test.py"}
        for file, source in tests.items():
            if not draft.holds(path := draft.package.parent / TESTS / file):
                draft.write(path, package.HEADER + source.read_text("utf-8"))

    def _fits(self, entry: InPlace, draft: Draft) -> bool:
        targets = [seam.target for seam, wrapper in self.patch.wrappers if wrapper.__name__ == entry.wrapper]
        in_order = entry.in_any_order or not any(is_decorated(draft, target) for target in targets)
        return in_order and all(map(draft.find, entry.needs))


@dataclass
class Commit:
    pull: Pull
    #: The whole new contents of the files that it adds or changes.
    files: dict[Path, bytes]
    #: The tree after it.
    result: Draft


def chosen_patches(only: Sequence[str] = ()) -> list[Patch]:
    """The patches named, or all, with those that they require and in that order."""
    patches = all_patches()
    by_name = {patch.name: patch for patch in patches}
    if unknown := [name for name in only if name not in by_name]:
        raise StagingError(f"no such patch: {', '.join(unknown)}. The patches are: {', '.join(by_name)}")
    wanted = set(only or by_name)
    for patch in reversed(patches):
        if patch.name in wanted:
            wanted.update(patch.requires)
    return [patch for patch in patches if patch.name in wanted]


def states(tree: SourceTree) -> Status:
    """As for the overlay, but a fork needs none of its start-up, and gets a review and a test run."""
    plan, found = Plan(tree, all_patches(), set(), untested=True), Status()
    for patch in all_patches():
        found[patch.name] = (
            _NO_USE_IN_A_FORK if patch.name in layouts.OVERLAY_ONLY else plan.assess(patch, found)
        )
    return found


def commits(draft: Draft, patches: Sequence[Patch], found: Status) -> Iterator[Commit]:
    """Raises `StagingError` at the first patch that can't be staged."""
    for patch in patches:
        finding = found[patch.name]
        if finding.state is State.UNSUPPORTED:
            raise StagingError(
                f"{patch.name}: missing anchor: {'; '.join(finding.missing) or finding.reason}"
            )
        if finding.state is not State.APPLIED:
            continue
        pull, before, draft = Pull(patch), draft, draft.copy()
        try:
            pull.apply(draft)
        except (StagingError, SyntaxError) as error:
            raise StagingError(f"{patch.name}: {error}") from None
        if not layouts.has_fix(patch.name, draft):
            raise StagingError(f"{patch.name}: its edits don't leave what versions/layouts.py lists in FIXED")
        files = {path: text for path, text in draft.written.items() if before.written.get(path) != text}
        yield Commit(pull, files, draft)


def forks(tree: SourceTree) -> Iterator[Draft]:
    """Each tree that a whole run, or one with a single `--only`, passes through."""
    found = states(tree)
    runs = [chosen_patches(only) for only in [(), *([name] for name in found.named(State.APPLIED))]]
    start = Draft(tree.package)
    for module in layouts.STEP_MODULES:
        start.parse(module)  # once for all the runs
    for patches in runs:
        yield from (commit.result for commit in commits(start, patches, found))

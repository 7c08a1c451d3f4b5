"""Reads `patches/<name>/`, and turns each patch into the contents of one commit."""

from __future__ import annotations

import re
import runpy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorrt_llm_ext.overlay.needs import needs_of
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.overlay.report import Status
from tensorrt_llm_ext.patches.record import Finding, Patch, State
from tensorrt_llm_ext.seams.source import STAGED_PACKAGE, SourceTree, has_staged_fix
from tensorrt_llm_ext.settings import Settings

from .draft import Draft, StagingError
from .package import FOLDERS, HEADER, Package

FOLDER = Path(__file__).resolve().parents[2] / "patches"
TESTS = Path("tests/unittest/_torch", STAGED_PACKAGE)
_NO_USE_IN_A_FORK = Finding(State.NOT_NEEDED, "only the overlay needs it")


class Pull:
    """One patch as a pull request."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.folder = patch, FOLDER / patch.name
        if absent := [name for name in ("PR.md", "test.py") if not (self.folder / name).is_file()]:
            raise StagingError(f"patches/{patch.name}/ lacks {', '.join(absent)}")
        title, _, description = (self.folder / "PR.md").read_text("utf-8").partition("\n")
        self.title = title.removeprefix("# ")
        # Git drops a line that starts with # whenever a message is edited.
        self.message = self.title + "\n" + re.sub(r"^#+ (.*)", r"\1:", description, flags=re.MULTILINE)


@dataclass
class Commit:
    pull: Pull
    #: The whole new contents of the files that it adds or changes.
    files: dict[Path, bytes]
    #: Why its edits in place were not used, if it has any.
    note: str


class Stager:
    def __init__(self, tree: SourceTree) -> None:
        self.tree, self.patches = tree, all_patches()
        #: As for the overlay, but a fork needs none of its start-up, and gets a review and a test run.
        self.found = Status()
        plan = Plan(tree, self.patches, Settings(untested=True))
        for patch in self.patches:
            finding = _NO_USE_IN_A_FORK if patch.overlay_only else plan.assess(patch, self.found)
            needs = needs_of(patch.name)
            used = needs.attributes.union(site.target for site in needs.sites(tree))
            old = [form.stands_for[0] for form in plan.earlier_forms if used.intersection(form.stands_for)]
            if old and finding.state is State.APPLIED:  # the overlay adapts those by changing classes
                finding = Finding(State.UNSUPPORTED, f"{old[0]}, in the form that it has from 1.3 on")
            self.found[patch.name] = finding
        self._package = Package(tree, [*self._as_modules(tree), *self.found.named(State.APPLIED)])

    def chosen(self, only: Sequence[str] = ()) -> list[Patch]:
        """The patches named, or all, with those that they need, in the order of their commits."""
        wanted, before = set(only or self.found), set()
        while wanted != before:
            before = set(wanted)
            for patch in self.patches:
                if patch.name in wanted:
                    wanted.update(patch.requires, patch.guarded_by)
                # From the overlay, it would hand the staged patch objects of another copy of its classes.
                elif self.found[patch.name].state is State.APPLIED and any(
                    (f"patches.{other}", None) in self._package.reach(patch.name) for other in wanted
                ):
                    wanted.add(patch.name)
        return [patch for patch in self.patches if patch.name in wanted]

    def commits(self, patches: Sequence[Patch]) -> Iterator[Commit]:
        """Raises `StagingError` at the first patch that can't be staged."""
        draft = Draft(self.tree.package)
        for patch in patches:
            if (finding := self.found[patch.name]).state is State.UNSUPPORTED:
                raise StagingError(
                    f"{patch.name}: missing anchor: {'; '.join(finding.missing) or finding.reason}"
                )
            if finding.state is not State.APPLIED:
                continue
            pull, before = Pull(patch), draft
            try:
                draft, in_place, note = self._edited(before, patch.name)
                if not in_place:
                    self._add_modules(draft, patch.name)
            except (StagingError, SyntaxError) as error:
                raise StagingError(f"{patch.name}: {error}") from None
            tests = {"conftest.py": FOLDER / "fixtures.py", f"test_{patch.name}.py": pull.folder / "test.py"}
            for file, source in tests.items():
                if not draft.holds(path := draft.package.parent / TESTS / file):
                    draft.write(path, HEADER + source.read_text("utf-8"))
            files = {path: text for path, text in draft.written.items() if before.written.get(path) != text}
            yield Commit(pull, files, note)

    def forks(self) -> Iterator[Draft]:
        """Upstream's files in each state that a whole run, or one with a single `--only`, passes through."""
        applied = self.found.named(State.APPLIED)
        drafts = {(): Draft(self.tree.package)}
        for only in [(), *([name] for name in applied)]:
            run = tuple(patch.name for patch in self.chosen(only) if patch.name in applied)
            for count, name in enumerate(run):
                if run[: count + 1] not in drafts:
                    drafts[run[: count + 1]] = self._edited(drafts[run[:count]], name)[0]
                    yield drafts[run[: count + 1]]

    def _edited(self, before: Draft, name: str) -> tuple[Draft, bool, str]:
        """A copy with upstream's files edited; whether that is the whole fix; and if not, why."""
        path, note = FOLDER / name / "edits.py", ""
        if (given := runpy.run_path(str(path)) if path.is_file() else {}).get("EDITS"):
            try:
                if (pin := self._package.pin(name)) != given.get("PIN"):
                    raise StagingError(f"the patch has changed since edits.py was written (its pin is {pin})")
                draft = before.copy()
                for edit in given["EDITS"]:
                    edit.apply(draft)
                if not has_staged_fix(draft, name):
                    raise StagingError("has_staged_fix does not know the lines of its edits.py")
                return draft, True, ""
            except StagingError as error:
                note = f"staged as a module, not in place: {error}"
        self._package.attach(draft := before.copy(), name)
        return draft, False, note

    def _add_modules(self, draft: Draft, name: str) -> None:
        earlier = self._as_modules(draft)
        expected = self._package.files(earlier)
        for path, text in self._package.files([*earlier, name]).items():
            there = draft.read(path).decode().replace("\r\n", "\n") if draft.holds(path) else None
            if there != expected.get(path):
                raise StagingError(
                    f"{path} is not as an earlier run would leave it now: stage all patches afresh"
                )
            if there != text:
                draft.write(path, text)

    def _as_modules(self, tree: SourceTree) -> list[str]:
        return [name for name in self.found if tree.file(f"{STAGED_PACKAGE}.{FOLDERS['patches']}.{name}")]

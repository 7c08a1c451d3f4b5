"""Reads `patches/<name>/`, and turns each patch into the contents of its commits."""

import difflib
import hashlib
import re
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorrt_llm_ext.overlay.needs import needs_of
from tensorrt_llm_ext.overlay.plan import Plan, all_patches
from tensorrt_llm_ext.patches.record import Finding, State
from tensorrt_llm_ext.seams import staged
from tensorrt_llm_ext.seams.source import STAGED_PACKAGE, has_staged_fix
from tensorrt_llm_ext.settings import Settings

from .draft import Draft, StagingError, by_ruff, lines_of
from .modules import FOLDER, WORDING, reference
from .package import ROOT, Fork

PATCHES = {patch.name: patch for patch in all_patches()}


class Pull:
    """One commit's message and test. The commit brings what the test imports."""

    def __init__(self, folder: Path) -> None:
        title, _, description = (folder / "PR.md").read_text("utf-8").partition("\n")
        self.name, self.title = re.sub(r"(before|after)-\d+-", "", folder.name), title.removeprefix("# ")
        # Git drops a line that starts with # whenever a message is edited.
        self.message = self.title + "\n" + re.sub(r"^#+ (.*)", r"\1:", description, flags=re.MULTILINE)
        self.test = (folder / "test.py").read_text("utf-8")
        found = re.findall(rf"from {ROOT}\.?(\S*) import (\([^)]*|.*)", self.test)
        self.imports = [reference(each[0], name) for each in found for name in re.findall(r"\w+", each[1])]


def pulls_of(name: str) -> list[Pull]:
    folder = FOLDER / name
    return [*map(Pull, [*sorted(folder.glob("before-*")), folder, *sorted(folder.glob("after-*"))])]


def chosen(only: Sequence[str] = ()) -> list[str]:
    """The patches named, or all, with those that they need, in the order of their commits."""

    def needed(*names: str) -> list[str]:
        before = ((*needed(*PATCHES[name].requires, *PATCHES[name].guarded_by), name) for name in names)
        return [*dict.fromkeys(each for found in before for each in found)]

    if unknown := [name for name in only if name not in PATCHES]:
        raise StagingError(f"no such patch: {', '.join(unknown)}. The patches are: {', '.join(PATCHES)}")
    return [name for name in needed(*WORDING["ORDER"], *PATCHES) if name in needed(*only or PATCHES)]


class Commit(NamedTuple):
    patch: str
    pull: Pull
    #: The whole new contents of the files that it adds or changes, and the same as a diff.
    files: dict[Path, str]
    diff: str
    #: Why its edits in place were not used, if it has any.
    note: str


class Stager:
    def __init__(self, tree: Draft, base: Draft | None = None) -> None:
        """`base` is `tree` as it was before its first staged feature."""
        self.tree, self._base, self.found = tree, base or tree, {}
        plan = Plan(self._base, [*PATCHES.values()], Settings(untested=True))
        for name, patch in PATCHES.items():
            if patch.overlay_only:
                self.found[name] = Finding(State.NOT_NEEDED, "only the overlay needs it")
                continue
            finding, needs = plan.assess(patch, self.found), needs_of(name)
            used = needs.attributes.union(site.target for site in needs.sites(self._base))
            other = [form.stands_for[0] for form in plan.forms if used.intersection(form.stands_for)]
            if not (FOLDER / name / "edits.py").is_file():  # a module may use any name that has moved
                other += [each for form in plan.forms if not form.stands_for for each in form.attributes]
            if has_staged_fix(tree, name):
                finding = Finding(State.ALREADY_UPSTREAM, "this fix is in the source")
            elif other and finding.state is State.APPLIED:  # the overlay adapts those by changing classes
                finding = Finding(State.UNSUPPORTED, f"{other[0]}, in the form that it has in 1.3")
            self.found[name] = finding

    def commits(self, names: Sequence[str]) -> Iterator[Commit]:
        """Raises `StagingError` at the first patch that can't be staged."""
        for name, found in ((name, self.found[name]) for name in names):
            if found.state is State.UNSUPPORTED:
                raise StagingError(f"{name}: missing anchor: {'; '.join(found.missing) or found.reason}")
        new = [name for name in names if self.found[name].state is State.APPLIED]
        if new and self._base.file(STAGED_PACKAGE):
            raise StagingError(f"the history has no commit from before {ROOT}: stage all patches afresh")
        there = [name for name in chosen() if new and has_staged_fix(self.tree, name)]
        there = [name for name in there if not has_staged_fix(self._base, name)]
        upstream, features, wanted, now = self._base, [], [], Draft(self.tree.package, self._base.written)
        tests = self.tree.package.parent / "tests/unittest/_torch" / STAGED_PACKAGE
        fixtures = {tests / "conftest.py": (FOLDER / "fixtures.py").read_text("utf-8")}
        for name, pull in [(each, pull) for each in (*there, *new) for pull in pulls_of(each)]:
            wanted, note = wanted + pull.imports, ""
            if pull.name == name:
                edited, note = self._in_place(upstream, name)
                upstream, features = edited or upstream, features if edited else [*features, name]
            if name in there[:-1]:  # of an earlier run, only the end counts
                continue
            own = by_ruff(fixtures | {tests / f"test_{pull.name}.py": pull.test})
            files = {path: text for path, text in own.items() if not now.holds(path)}
            files |= Fork(self._base, features).files(upstream, wanted)
            diffs = {path: diff for path, text in files.items() if text and (diff := _diff(now, path, text))}
            now.written |= (files := {path: files[path] for path in diffs})
            if name in new:
                yield Commit(name, pull, files, "".join(diffs.values()), note)

    def pin(self, name: str) -> str:
        """A hash of the patch's own code, without its record, its case and its comments."""
        code = re.sub(r'(?s)""".*?"""', "", Fork(self._base, [name]).own_code(name))
        return hashlib.sha256(" ".join(re.findall(r"\w+|[-+*/<>=!%&|]+", code)).encode()).hexdigest()[:12]

    def _in_place(self, before: Draft, name: str) -> tuple[Draft | None, str]:
        """A copy with the patch's edits, if it has any. If they are of no use, the reason."""
        if not (path := FOLDER / name / "edits.py").is_file() or staged.has_feature(self.tree, name):
            return None, ""
        given, draft = runpy.run_path(str(path)), Draft(before.package, before.written)
        try:
            if (pin := self.pin(name)) != given["PIN"]:
                raise StagingError(f"the patch has changed since edits.py was written (its pin is {pin})")
            given["apply"](draft)
        except StagingError as error:
            return None, f"staged as a module, not in place: {error}"
        return draft, ""


def _diff(now: Draft, path: Path, text: str) -> str:
    name, old = path.relative_to(now.package.parent), now.read(path).decode() if now.holds(path) else ""
    sides = lines_of(old), lines_of(text), f"a/{name}" if old else "/dev/null", f"b/{name}"
    return "".join(difflib.unified_diff(*sides)) if old != text else ""

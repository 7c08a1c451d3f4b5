"""On a TensorRT-LLM that the tests have not run on, each engine proves the other patches before it serves."""

from __future__ import annotations

import glob
import hashlib

from ... import settings
from ...seams.source import SourceTree
from ..record import Finding, Patch, State
from ..trial import Failed, Trial

#: By `digest`. They only save an engine the check, so a change of ours never outdates them.
TESTED = {
    "fb31886909b25a5e": "1.3.0rc3",
    "eb50705bccc46df0": "1.2.0rc2",
    "8f2ce65167fc872e": "1.2.0rc1",
}


def digest(tree: SourceTree) -> str:
    """Of all its Python. The tests have no compiled layer, so a wheel never matches."""
    found = hashlib.sha256(repr([path.name for path in tree.package.glob("bindings*.so")]).encode())
    for name in sorted(glob.glob("**/*.py", root_dir=tree.package, recursive=True)):  # it follows links
        found.update(tree.read(tree.package / name))
    return found.hexdigest()[:16]


def _probe(tree: SourceTree) -> Finding | None:
    wanted = settings.read()
    if wanted.self_check:
        return None
    if version := TESTED.get(digest(tree)):
        return Finding(State.NOT_NEEDED, f"the tests have run on this source, {version}")
    return Finding(State.DISABLED, "TLLM_EXT_UNTESTED=1") if wanted.untested else None


PATCH = Patch(
    name="self_check",
    fault="A function can keep its names and change its meaning, so that a patch gives wrong tokens.",
    report="none: only an overlay needs this",
    remove_when="the other patches are gone",
    can_change_tokens=False,
    overlay_only=True,
    probe=_probe,
)


@PATCH.verified_on()
def case(trial: Trial) -> str:
    if fault := trial.check_itself():
        raise Failed(fault)
    return "the engine passes its start-up check"

"""What the overlay uses of a fork in which `scripts/stage_upstream.py` has staged features."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from .source import STAGED_PACKAGE, UPSTREAM, Site, SourceTree
from .state import MAKERS

STEP_RESULTS = Site(f"{STAGED_PACKAGE}.serving.state:StepResults")


def has_feature(tree: SourceTree, patch: str) -> bool:
    """As modules, and not as a few lines in place."""
    return tree.file(f"{STAGED_PACKAGE}.features.{patch}") is not None


def handler(patch: str, name: str) -> Site:
    return Site(f"{STAGED_PACKAGE}.features.{patch}:{name}")


def state_classes(tree: SourceTree) -> Iterator[tuple[Site, Callable[..., object]]]:
    """Where the fork makes an `ext`, and what makes ours."""
    for owner, make in MAKERS.items():
        sites = (Site(f"{owner.module}:{name}") for name in ("RequestState", "ResultState", "EngineState"))
        yield from ((site, make) for site in sites if tree.has(site))


def loaded(site: Site) -> Any:
    return getattr(importlib.import_module(f"{UPSTREAM}.{site.module}"), site.path[0])

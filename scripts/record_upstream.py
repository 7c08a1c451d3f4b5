#!/usr/bin/env python3
"""Writes tensorrt_llm_ext/overlay/tested.json from the source that the tests run on.

Run it after changing a seam or a patch's hooks, and after the whole suite has passed on a newer source.
The file holds names and hashes, and none of upstream's code.
"""

import argparse
import gc
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.upstreaming.draft import Draft
from scripts.upstreaming.pulls import Stager
from tensorrt_llm_ext.overlay import tested
from tensorrt_llm_ext.overlay.needs import described_attributes, needs_of
from tensorrt_llm_ext.overlay.plan import all_patches
from tensorrt_llm_ext.seams.source import STEP_MODULES, Function, Site, SourceTree

#: The tests run on these too. Each lies beside the main source, in a folder whose name ends in the version.
EARLIER = ("1.2.0rc2", "1.2.0rc1")


def make_record(tree: SourceTree, forks: Iterable[SourceTree] = ()) -> tested.Record:
    """`forks` are the other trees that the patches may apply to, such as `tree` with some fixes staged."""
    sites = (site for patch in all_patches() for site in needs_of(patch.name).sites(tree))
    relied_on = {site.target for site in sites if isinstance(tree.find(site.target), Function)}
    # Most forks have most files in common, so each version of a file is looked at once.
    versions: dict[str, dict[str | None, SourceTree]] = defaultdict(dict)
    for each in (tree, *forks):
        for module in {*STEP_MODULES, *(Site(target).module for target in relied_on)}:
            versions[module].setdefault(tested.file_hash(each, module), each)
    step = {
        target
        for module in STEP_MODULES
        for each in versions[module].values()
        for target in tested.step_functions(each, module)
    }
    version = re.search(r'__version__ = "(.*)"', (tree.package / "version.py").read_text())
    return {
        "version": version[1] if version else "the tested version",
        "unseen": sorted(described_attributes() - tree.words),
        "files": {module: tested.file_hash(tree, module) for module in versions},
        "functions": {
            target: sorted(
                {tested.fingerprint(each.find(target)) for each in versions[Site(target).module].values()}
            )
            for target in step | relied_on
        },
        "step": sorted(step),
    }


def main() -> None:
    default = os.environ.get("TRTLLM_SOURCE") or "~/.cache/tensorrt_llm_ext/TensorRT-LLM"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", default=default, help="holds tensorrt_llm/ (default: %(default)s)"
    )
    package = Path(parser.parse_args().source).expanduser() / "tensorrt_llm"
    if not package.is_dir():
        parser.error(f"{package} is not a folder")
    tree = Draft(package)
    earlier = [
        package.parent.with_name(f"{package.parent.name}-{version}") / package.name for version in EARLIER
    ]
    if absent := [str(folder) for folder in earlier if not folder.is_dir()]:
        parser.error(f"the record covers earlier versions too, and needs {', '.join(absent)}")
    others = [*Stager(tree).forks(), *map(SourceTree, earlier)]
    tested.RECORD_FILE.write_text(_one_entry_a_line(make_record(tree, others)))


def _one_entry_a_line(record: tested.Record) -> str:
    def section(value: object) -> str:
        if isinstance(value, dict):
            rows = (f"  {json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value))
            return "{\n" + ",\n".join(rows) + "\n }"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{name}": {section(value)}' for name, value in record.items()) + "\n}\n"


if __name__ == "__main__":
    gc.disable()  # syntax trees hold no cycles, and walking them would double the time
    main()

#!/usr/bin/env python3
"""Records a TensorRT-LLM source as tested, so that its engines skip the start-up check.

Run it once the whole suite has passed on that source. Only a digest and the version are written.
"""

import argparse
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tensorrt_llm_ext.patches import self_check
from tensorrt_llm_ext.seams.source import SourceTree
from tests.harness import hosts


def record(package: Path, module: Path) -> None:
    text, digest = module.read_text(), self_check.digest(SourceTree(package))
    if digest not in text:
        version = runpy.run_path(str(package / "version.py"))["__version__"]
        module.write_text(text.replace("TESTED = {\n", f'TESTED = {{\n    "{digest}": "{version}",\n'))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", type=Path, default=hosts.source_root(), help="holds tensorrt_llm/"
    )
    if not (package := parser.parse_args().source.expanduser() / "tensorrt_llm").is_dir():
        parser.error(f"{package} is not a folder")
    record(package, Path(self_check.__file__))


if __name__ == "__main__":
    main()

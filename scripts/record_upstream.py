#!/usr/bin/env python3
"""Writes tensorrt_llm_ext/versions/tested.json from the source that the tests run on.

Run it after changing a patch's seams or what its modules use of upstream, and after the whole suite has
passed on a newer source. The file holds names and hashes, and none of upstream's code.
"""

import argparse
import gc
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from scripts.upstreaming.pulls import forks
from scripts.upstreaming.reliance import make_record
from tensorrt_llm_ext.overlay import SourceTree


def main() -> None:
    default = os.environ.get("TRTLLM_SOURCE") or "~/.cache/tensorrt_llm_ext/TensorRT-LLM"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", nargs="?", default=default, help="holds tensorrt_llm/ (default: %(default)s)"
    )
    package = Path(parser.parse_args().source).expanduser() / "tensorrt_llm"
    if not package.is_dir():
        parser.error(f"{package} is not a folder")
    record = make_record(package, forks(SourceTree(package)))
    (ROOT / "tensorrt_llm_ext/versions/tested.json").write_text(_one_entry_a_line(record))


def _one_entry_a_line(record: dict) -> str:
    def section(value: object) -> str:
        if isinstance(value, dict):
            rows = (f"  {json.dumps(key)}: {json.dumps(value[key])}" for key in sorted(value))
            return "{\n" + ",\n".join(rows) + "\n }"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{name}": {section(value)}' for name, value in record.items()) + "\n}\n"


if __name__ == "__main__":
    gc.disable()  # syntax trees hold no cycles, and walking them would double the time
    main()

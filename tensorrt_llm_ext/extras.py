"""Says how to install a missing extra. The project is on no package index, so its name alone won't do."""

from __future__ import annotations

import importlib.metadata
import json
import shlex
from pathlib import Path

_PROJECT = "tensorrt_llm_ext"
_EXTRA_OF_MODULE = {
    **dict.fromkeys(("numpy", "psutil", "safetensors", "torch", "tqdm", "transformers"), "embedded"),
    "llguidance": "grammars",
    "tensorrt_llm": "tensorrt_llm",
}
_ADVICE = ". Install it with: "


def explain(error: ImportError) -> str:
    """The error's message, with the command that mends it if an extra would."""
    module = (error.name or "").partition(".")[0]
    if module not in _EXTRA_OF_MODULE or _ADVICE in str(error):
        return str(error)
    return f"{error}{_ADVICE}pip install {shlex.join(_pip_arguments(_EXTRA_OF_MODULE[module]) or [module])}"


def _pip_arguments(extra: str) -> list[str] | None:
    """The extra, from wherever this copy came. None if nothing records that."""
    checkout = Path(__file__).resolve().parents[1]
    if (checkout / "pyproject.toml").is_file() and (checkout / "scripts" / "stage_upstream.py").is_file():
        return ["-e", f"{checkout}[{extra}]"]
    try:
        origin = json.loads(importlib.metadata.distribution(_PROJECT).read_text("direct_url.json") or "null")
    except importlib.metadata.PackageNotFoundError:
        return None
    if origin is None:  # it came from an index or a folder of wheels, where pip will find it again
        return [f"{_PROJECT}[{extra}]"]
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # pip 23 wants a host after `name @ git+`
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return [f"{_PROJECT}[{extra}] @ {url}"]

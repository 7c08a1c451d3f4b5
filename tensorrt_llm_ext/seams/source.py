"""Reads upstream's source without importing it.

Probing the text rather than the live objects sees through decorators, sees the attributes that a method
uses, and gives the same answer for an installed package and for a checkout.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

UPSTREAM = "tensorrt_llm"
Function = (ast.FunctionDef, ast.AsyncFunctionDef)

PYEXECUTOR = "_torch.pyexecutor"
EXECUTOR = f"{PYEXECUTOR}.py_executor:PyExecutor"
ENGINE = f"{PYEXECUTOR}.model_engine:PyTorchModelEngine"
DECODER_RUNNER = f"{PYEXECUTOR}.engine.runners.decoder.runner:DecoderRunner"
CACHE = f"{PYEXECUTOR}.resource_manager:KVCacheManager"
SAMPLER = f"{PYEXECUTOR}.sampler"
REQUEST = f"{PYEXECUTOR}.llm_request"

#: The package that `scripts/stage_upstream.py` adds to a fork.
STAGED_PACKAGE = "decoding"

#: Modules whose definitions later went elsewhere.
_MOVED = {
    "plugin.plugin": ["_torch.distributed.allreduce_helper"],
    "_torch.attention_backend.trtllm": ["_torch.attention.backends.trtllm"],
    "serve.openai_protocol": [
        f"serve.openai_protocol.{part}" for part in ("sampling", "completions", "chat")
    ],
}
#: The parts of upstream whose objects our Protocols describe.
_DESCRIBED = (
    *("_torch/pyexecutor/**/*.py", "_torch/attention_backend/*.py", "_torch/distributed/*.py"),
    *("_torch/modules/embedding.py", "_torch/model_config.py", "executor/**/*.py", "inputs/*.py"),
    *("llmapi/*.py", "serve/openai_*.py", "mapping.py", "sampling_params.py"),
    *("_torch/attention/backends/*.py", "serve/openai_protocol/*.py"),
)


@dataclass(frozen=True)
class Site:
    """A name in upstream's source, and the form that we rely on it having."""

    #: "module:Class.member", with the module relative to `tensorrt_llm`.
    target: str
    #: The function's first parameters, in order, without `self`.
    takes: tuple[str, ...] = ()
    #: Attributes, variables, keywords or fields that its body must name.
    mentions: tuple[str, ...] = ()
    #: A word that the tree has if it has this site's feature at all. Without it the site is passed over.
    only_with: str | None = None

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def path(self) -> list[str]:
        return self.target.partition(":")[2].split(".")

    def member(self, name: str) -> Site:
        return Site(f"{self.target}.{name}")


class SourceTree:
    def __init__(self, package: Path) -> None:
        """`package` is the `tensorrt_llm/` folder."""
        self.package = package
        self._modules: dict[str, ast.Module | None] = {}

    def file(self, module: str) -> Path | None:
        base = self.package.joinpath(*module.split("."))
        return next(filter(self.holds, (base / "__init__.py", base.with_suffix(".py"))), None)

    def holds(self, path: Path) -> bool:
        return path.is_file()

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def parse(self, module: str) -> ast.Module | None:
        """None if there is no such module. Raises `SyntaxError`."""
        if module not in self._modules:
            path = self.file(module)
            self._modules[module] = ast.parse(self.read(path), str(path)) if path else None
        return self._modules[module]

    def home(self, site: Site) -> str:
        """The module in which this tree has the site."""
        found = {module: self._find_in(module, site.path) for module in homes(site.module)}
        defining = (module for module, node in found.items() if node and not isinstance(node, ast.ImportFrom))
        return next(defining, None) or next(filter(found.get, reversed(found)), site.module)

    def find(self, target: str) -> ast.AST | None:
        """The statement that defines or imports "module:Class.member"."""
        site = Site(target)
        return self._find_in(self.home(site), site.path)

    def has(self, site: Site) -> bool:
        return self.mismatch(site) is None

    def lacks_feature(self, site: Site) -> bool:
        return site.only_with is not None and site.only_with not in self.words and not self.has(site)

    def mismatch(self, site: Site) -> str | None:
        """How the tree differs from what `site` expects, or None."""
        if (node := self.find(site.target)) is None:
            return f"{site.target} is missing"
        if parameters(node)[: len(site.takes)] != site.takes:
            return f"{site.target} does not take ({', '.join(site.takes)})"
        if site.mentions and (unused := sorted(set(site.mentions) - self._names_used(site, node))):
            return f"{site.target} does not use {', '.join(unused)}"
        return None

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every identifier in the parts of upstream whose objects we handle."""
        paths = (path for pattern in _DESCRIBED for path in self.package.glob(pattern))
        return frozenset(map(bytes.decode, set(re.findall(rb"\w+", b"\n".join(map(self.read, paths))))))

    def _find_in(self, module: str, path: list[str]) -> ast.AST | None:
        """A member of a class that the module only imports is looked for where the class comes from."""
        first = _member(self.parse(module), path[0])
        if isinstance(first, ast.ImportFrom) and path[1:] and (file := self.file(module)):
            package = ".".join((UPSTREAM, *file.relative_to(self.package).parts[:-1]))
            origin = importlib.util.resolve_name("." * first.level + (first.module or ""), package)
            return self._find_in(origin.removeprefix(f"{UPSTREAM}."), path)
        return functools.reduce(_member, path[1:], first)

    def _names_used(self, site: Site, node: ast.AST) -> set[str]:
        """With those of a sibling called `..._impl`, to which a function may have handed its body."""
        used, owner = names_in(node), site.target.removesuffix(site.path[-1])
        bodies = (self.find(owner + name) for name in used if name.endswith("_impl") and name.isidentifier())
        return used.union(*(names_in(body) for body in bodies if body))


def homes(module: str) -> tuple[str, ...]:
    """Where a module's definitions may be: `sampler.py` became `sampler/sampler.py`, as did others."""
    return module, *_MOVED.get(module, [f"{module}.{module.rpartition('.')[2]}"])


def has_staged_fix(tree: SourceTree, patch_name: str) -> bool:
    """Whether the tree has the fix as the stager writes it, or as it did in version 0.1.0."""
    if any(tree.file(f"{STAGED_PACKAGE}.{folder}.{patch_name}") for folder in ("features", "decorators")):
        return True
    if patch_name == "pipeline_reuse":  # one statement has moved below another
        loop = ast.walk(tree.find(f"{EXECUTOR}._executor_loop_pp") or ast.Pass())
        listed = prepared = 0
        for node in loop:
            if isinstance(node, ast.Assign) and "_add_inflight_ids" in names_in(node):
                listed = node.lineno
            elif isinstance(node, ast.Attribute) and node.attr == "prepare_resources":
                prepared = max(prepared, node.lineno)
        return listed > prepared > 0
    enqueue = "executor.base_worker:BaseWorker._enqueue_request"
    # A fix in place is known by a name that it brings.
    target, name = {
        "allreduce_guard": ("_torch.distributed.ops:AllReduce.forward", "needs_nccl"),
        "guided_decoding": (enqueue, "with_guide"),
        "launch_guards": (f"{EXECUTOR}._can_queue", "launch_guard"),
        "openai_server": ("serve.openai_server:OpenAIServer.openai_chat", "open_stream"),
        "penalties": (enqueue, "with_penalties"),
        "pinned_inputs": (f"{ENGINE}._prepare_inputs", "_inputs_sent"),
        "postprocess_workers": ("executor.postproc_worker:PostprocWorker._handle_input", "AllOutputs"),
        "queued_aborts": (f"{EXECUTOR}._handle_canceled_requests", "activate_aborted"),
        "single_step_greedy": (f"{SAMPLER}:TorchSampler.update_requests", "host_state"),
        "skipped_steps": (f"{EXECUTOR}._schedule", "note_skipped_steps"),
        "startup": (f"{CACHE}.get_max_atten_window_upper_bound", "has_rows"),
    }.get(patch_name, ("", ""))
    return bool(target) and any(tree.has(Site(target, mentions=(each,))) for each in (name, f"_{name}"))


def known_obstacle(tree: SourceTree) -> str | None:
    """Why patches of the sampler and the engine miss their sites, on a layout that we know."""
    if tree.find(EXECUTOR) and not tree.file("executor.base_worker"):
        return "this TensorRT-LLM is older than those that the overlay serves, which start at 1.2.0rc1"
    return None


def bound_by(statement: ast.AST) -> list[str]:
    if isinstance(statement, (*Function, ast.ClassDef)):
        return [statement.name]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        parts = (part for target in targets for part in getattr(target, "elts", [target]))
        return [part.id for part in parts if isinstance(part, ast.Name)]
    return []


def parameters(node: ast.AST) -> tuple[str, ...]:
    if not isinstance(node, Function):
        return ()
    arguments = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
    return tuple(argument.arg for argument in arguments if argument.arg not in ("self", "cls"))


def names_in(node: ast.AST) -> set[str]:
    """The variables, attributes, keywords and strings under `node`."""
    names = set()
    for child in ast.walk(node):
        for field in ("id", "attr", "arg", "name", "value"):
            if isinstance(name := getattr(child, field, None), str):
                names.add(name)
    return names


def _member(owner: ast.AST | None, name: str) -> ast.AST | None:
    body = getattr(owner, "body", [])
    return next((statement for statement in reversed(body) if name in bound_by(statement)), None)


def returns_a_value(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))

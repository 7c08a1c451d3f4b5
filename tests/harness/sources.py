"""Altered copies of upstream's source, for the tests of other versions.

No later tree can be run here. `august_2026`, and the changes in `later.py`, give 1.3.0rc3 the interfaces that
were read in later files. They show that our adapters fit those interfaces, and nothing of those versions.
"""

import ast
import contextlib
import re
import subprocess
import tempfile
import textwrap
from pathlib import Path

from tensorrt_llm_ext.seams.source import Site, SourceTree
from tests.standin.launch import BYTECODE

from .hosts import source_root

EXECUTOR = "_torch/pyexecutor/"


@contextlib.contextmanager
def folder_to_run():
    """A folder for a copy that will run. It shares the source's bytecode, which takes long to compile."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        own, shared = (BYTECODE / path.relative_to("/") for path in (folder, source_root().resolve()))
        for needed in (own.parent, shared):
            needed.mkdir(parents=True, exist_ok=True)
        own.symlink_to(shared)
        try:
            yield folder
        finally:
            own.unlink()


class Copy:
    """Links to the source, but for the files that are edited. Paths are relative to `tensorrt_llm/`."""

    def __init__(self, root):
        self.root, self.package = Path(root), Path(root, "tensorrt_llm")
        self.root.mkdir(exist_ok=True)
        for child in source_root().resolve().iterdir():
            (self.root / child.name).symlink_to(child)

    def read(self, file):
        return (self.package / file).read_text()

    def write(self, file, text):
        """None deletes the file."""
        path = self.package / file
        for folder in reversed(path.parents[: len(Path(file).parts)]):
            if folder.is_symlink():
                real = folder.resolve()
                folder.unlink()
                folder.mkdir()
                for child in real.iterdir():
                    (folder / child.name).symlink_to(child)
            folder.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        if text is not None:
            path.write_text(text)

    def replace(self, file, *pairs):
        """Each pair is a pattern, which must match, and what takes its place."""
        text = self.read(file)
        for pattern, replacement in pairs:
            text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
            assert count, f"{file} has no {pattern}"
        self.write(file, text)

    def rename(self, old, new):
        """Throughout the tree, as a refactoring would."""
        search = ["grep", "-RlwF", "--include=*.py", old, "."]
        for file in subprocess.check_output(search, cwd=self.package, text=True).split():
            self.replace(file, (rf"\b{old}\b", new))

    def graft(self, other, *targets):
        """Makes each "module:Class.member" what it is in the `SourceTree` `other`, be that nothing."""
        for site in map(Site, targets):
            tree = SourceTree(self.package)
            file = Path(site.module.replace(".", "/") + ".py")
            if not tree.file(site.module):
                self.write(file, other.read(path).decode() if (path := other.file(site.module)) else None)
                continue
            old, new, lines = tree.find(site.target), other.find(site.target), self.read(file).splitlines()
            owner = tree.find(site.target.rpartition(".")[0]) if site.path[1:] else None
            text = textwrap.indent(ast.unparse(new), "    " * bool(owner)) if new else ""
            if old:
                lines[min(node.lineno for node in (old, *old.decorator_list)) - 1 : old.end_lineno] = [text]
            elif owner or not site.path[1:]:
                lines.insert(owner.end_lineno if owner else len(lines), text)
            self.write(file, "\n".join([*lines, ""]))


_LAZY_PACKAGE = """
import importlib

def __getattr__(name):
    if name == "{0}":
        raise AttributeError(name)
    return getattr(importlib.import_module(__name__ + ".{0}"), name)
"""

_SPLIT_CONTEXTS = """
    @property
    def context_requests(self):
        return self.context_requests_chunking + self.context_requests_last_chunk

    def _split(self, requests):
        self.context_requests_chunking = [r for r in requests if not r.is_last_context_chunk]
        self.context_requests_last_chunk = [r for r in requests if r.is_last_context_chunk]

    contexts_to_split = property(fset=_split)
"""

_NAMED_KEY = """
import collections
KeyType = collections.namedtuple("KeyType", "size draft first short is_all_greedy_sample", defaults=[True])
"""

_PADDING_AHEAD = """
    padding_dummy_request = property(lambda self: self.padding_dummy_requests.get(0))  # for the tests to read

    def _get_or_create_padding_dummy(self, cache):
        if 0 not in self.padding_dummy_requests:
            ids, width = [CUDA_GRAPH_DUMMY_REQUEST_ID], self.config.max_beam_width
            (request,) = cache.add_dummy_requests(ids, is_gen=True, max_beam_width=width)
            request.is_cuda_graph_dummy = True
            self.padding_dummy_requests[0] = request
        return self.padding_dummy_requests[0]

    def preallocate_padding_dummies(self, managers):
        cache = managers.get_resource_manager(self.config.kv_cache_manager_key)
        if self.enabled and self.padding_enabled:
            self._get_or_create_padding_dummy(cache)
"""


def august_2026(root):
    copy = Copy(root)
    sampled = r"requests=\1.context_requests_last_chunk + \1.generation_requests,"
    contexts_assigned = (r"\.context_requests(: \w+)? = ", ".contexts_to_split = ")
    copy.replace(
        EXECUTOR + "scheduler.py",
        contexts_assigned,
        (r"^class ScheduledRequests:\n", rf"\g<0>{_SPLIT_CONTEXTS}"),
    )
    copy.replace(
        EXECUTOR + "sampler.py",
        (r"^    scheduled_requests: ScheduledRequests$", "    requests: list"),
        (r"(?<=^ {12})scheduled_requests=(scheduled_requests),$", sampled),
        (r"state\.scheduled_requests\.context_requests", "[]"),
        (r"state\.scheduled_requests\.generation_requests", "state.requests"),
        (
            r"^    def get_cache_indirection\(",
            "    def validate_request(self, request):\n"
            "        assert request.py_max_new_tokens != 77, 'the sampler refuses 77'\n\n\\g<0>",
        ),
    )
    copy.replace(
        EXECUTOR + "py_executor.py",
        (r"^ *sample_state\.scheduled_requests\.context_requests = .*\n", ""),
        contexts_assigned,
        (r"sample_state\.scheduled_requests", "scheduled_requests"),
        (r"^    all_requests: .*", "    scheduled_requests: object = None"),
        (r"all_requests=scheduled_batch\.all_requests\(\)", "scheduled_requests=scheduled_batch"),
        (r"previous_batch\.all_requests\b", "previous_batch.scheduled_requests.all_requests()"),
        (r"= BatchStatePP\(", r"\g<0>scheduled_requests=scheduled_batch, "),
        (r"(?<=^ {12})scheduled_requests=(scheduled_batch),$", sampled),
        (
            r"^        # Check token ID ranges\n",
            "        self._validate_token_id_range(request)\n"
            "        self.sampler.validate_request(request)\n\n"
            "    def _validate_token_id_range(self, request):\n",
        ),
        (
            r"(def _handle_errors\([^)]*)\):\n",
            r"\1, charge_budget=True):\n        self.charges = getattr(self, 'charges', 0) + charge_budget\n",
        ),
    )
    copy.replace(
        EXECUTOR + "cuda_graph_runner.py",
        (r"^KeyType: .*", _NAMED_KEY),
        (r"^        return key$", "        return KeyType(*key)"),
        (r"^        batch_size = key\[0\]", r"        key = KeyType(*key)\n\g<0>"),
        (r"key in self\.graphs:", "key in self.graph_metadata:"),
        (
            r"^        if self\.padding_dummy_request is None:\n(?: {12}.*\n|\n)*",
            "        padding_dummy_request = self._get_or_create_padding_dummy(kv_cache_manager)\n",
        ),
        (r"self\.padding_dummy_request(: .*)? = None", "self.padding_dummy_requests = {}"),
        (r"self\.padding_dummy_request\b", "padding_dummy_request"),
        (r"^    def _get_padded_batch\(", rf"{_PADDING_AHEAD}\n\g<0>"),
    )
    copy.replace(
        EXECUTOR + "model_engine.py",
        contexts_assigned,
        (r"padding_dummy_request = None", "padding_dummy_requests = {}"),
        (
            r"^        self\._run_cuda_graph_warmup\(resource_manager\)\n",
            r"\g<0>        self.cuda_graph_runner.preallocate_padding_dummies(resource_manager)\n",
        ),
        (r"^    def _execute_logit_post_processors\(", r"    _apply_logits_processors = None\n\n\g<0>"),
    )
    for name in ("sampler", "scheduler"):
        text = re.sub(r"^(\s*from )\.", r"\1..", copy.read(f"{EXECUTOR}{name}.py"), flags=re.MULTILINE)
        copy.write(f"{EXECUTOR}{name}.py", None)
        copy.write(f"{EXECUTOR}{name}/{name}.py", text)
        copy.write(f"{EXECUTOR}{name}/__init__.py", _LAZY_PACKAGE.format(name))
    return copy


def pass_postprocess_errors_on(copy):
    """As later postprocess workers do: a failed request's response joins the batch as it is."""
    copy.replace(
        "executor/postproc_worker.py",
        (r"^from \.utils import ", r"\g<0>ErrorResponse, "),
        (
            r"^( +)client_id = inp\.rsp\.client_id\n",
            r"\g<0>\1if type(inp.rsp) is ErrorResponse:\n\1    return batch.append(inp.rsp)\n",
        ),
    )

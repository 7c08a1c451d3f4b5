"""Engines for the tests. They are slow to start, so tests that ask for the same one share it."""

from dataclasses import dataclass

import pytest

from tensorrt_llm_ext.seams.source import SAMPLER

from . import hosts, models, requests, tree
from .processes import DEADLINE, Child

#: Small, since warm-up really runs these sizes.
DEFAULTS = {"max_beam_width": 8, "max_batch_size": 8, "max_num_tokens": 256, "max_seq_len": 160}
DEFAULT_CACHE = {"max_tokens": 16384}
#: Capturing a graph on several of the stand-in's ranks is slow. Batches of other sizes run eagerly.
GRAPHS_ON_RANKS = {"batch_sizes": [1, 2]}
#: The embedded host has none of these; it runs such a test the same way each time.
_TRTLLM_ONLY = ("disable_overlap_scheduler", "cuda_graph_config", "sampler_type", "guided_decoding_backend")
_SAMPLER_NEEDS = {"beam_sampler", "skipped_steps", "worker_startup"}


@dataclass
class Spec:
    host: str
    model: str
    arguments: dict
    overlay: bool
    env: dict
    spawn: bool

    @property
    def key(self):
        return repr((self.model, sorted(self.arguments.items())))

    @property
    def ranks(self):
        return self.arguments.get("tensor_parallel_size", 1) * self.arguments.get("pipeline_parallel_size", 1)

    @property
    def in_process(self):
        return self.ranks == 1 and not self.spawn


class Engine:
    """A handle. The engine itself starts on the first call, and again if it has been shut down since."""

    def __init__(self, pool, spec):
        self._pool, self._spec = pool, spec

    def call(self, function, *args, deadline=DEADLINE):
        """Returns `function(llm, *args)`, run in the engine's process. On one rank, and unless `spawn` was
        asked for, `llm._executor.engine` is upstream's PyExecutor there.

        On a TensorRT-LLM host, an exception (from start-up too) arrives as `EngineError`, and a crash or a
        missed deadline as `EngineLost`.
        """
        return self._pool.call(self._spec, function, args, deadline)

    def generate(self, batch, deadline=DEADLINE):
        """One `Answer` per `Request`; all are submitted at once."""
        return self.call(requests.generate, batch, deadline=deadline)

    def discard(self):
        """Kills the engine's process. For a test that has left upstream's engine broken."""
        self._pool.discard(self._spec)


class EnginePool:
    def __init__(self):
        self._embedded = {}
        self._children = {}
        self._used = set()

    def get(self, host, model="llama", *, overlay=True, disable=(), env=None, spawn=False, **arguments):
        """`arguments` go to `LLM(...)`, with dicts for its config classes.

        `disable` names patches to switch off, `overlay=False` runs upstream alone, and `env` holds variables
        that are read after import. `spawn=True` lets `LLM(...)` spawn its workers, as it does by default.
        Otherwise one rank runs in the calling process, and several under mpirun.
        """
        arguments = (
            DEFAULTS | arguments | {"kv_cache_config": DEFAULT_CACHE | arguments.get("kv_cache_config", {})}
        )
        if host == "fork" and (disable or not overlay):
            pytest.skip("a fork's fixes can't be switched off")
        native_beams = arguments["max_beam_width"] > 1 and (not overlay or {*disable} & _SAMPLER_NEEDS)
        if host == "source" and native_beams:  # the C++ sampler, which has beams too, can't run here
            tree.require(host, f"{SAMPLER}:TorchSampler._prepare_beam_search")
        env = dict(env or {}, **({"TLLM_EXT_DISABLE": ",".join(disable)} if disable else {}))
        spec = Spec(host, models.path(model), arguments, overlay, env, spawn)
        if spec.ranks > 1 and host != "wheel":
            arguments.setdefault("cuda_graph_config", GRAPHS_ON_RANKS)
        if host == "wheel" and spec.ranks > hosts.gpu_count():
            pytest.skip(f"needs {spec.ranks} GPUs")
        return Engine(self, spec)

    def call(self, spec, function, args, deadline):
        child = None if spec.host == "embedded" else self._child(spec)
        self._used.add(child)
        return (
            child.call(spec, function, args, deadline) if child else function(self._embedded_llm(spec), *args)
        )

    def pause_unused(self):
        """Waiting ranks poll, and would slow every other test down. Call between tests."""
        for child in set(self._children.values()) - self._used:
            child.pause()
        self._used.clear()

    def discard(self, spec):
        if child := self._children.pop(_child_key(spec), None):
            child.close()

    def close(self):
        while self._children:
            self._children.popitem()[1].close()

    def _child(self, spec):
        key = _child_key(spec)
        if key not in self._children or not self._children[key].alive:
            self.discard(spec)
            host, _, ranks, spawn = key
            self._children[key] = Child(host, spec.overlay or spec.in_process, ranks, spawn)
        return self._children[key]

    def _embedded_llm(self, spec):
        from tensorrt_llm_ext.embedded import LLM

        if spec.key not in self._embedded:
            arguments = {name: value for name, value in spec.arguments.items() if name not in _TRTLLM_ONLY}
            arguments["kv_cache_config"] = {"max_tokens": arguments["kv_cache_config"]["max_tokens"]}
            self._embedded[spec.key] = LLM(spec.model, **arguments)
        return self._embedded[spec.key]


def _child_key(spec):
    # Changing the overlay's settings shuts a process's engines down, so the usual ones get their own process.
    usual = spec.overlay and not (spec.in_process and spec.env)
    return spec.host, usual, spec.ranks if spec.ranks > 1 and not spec.spawn else None, spec.spawn

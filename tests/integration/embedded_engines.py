"""Starts the embedded host, and looks inside it."""

import pytest

from tensorrt_llm_ext.embedded import LLM, SamplingParams
from tests.harness import models
from tests.harness.requests import Request

WIDTHS = pytest.mark.parametrize("width", [1, 4])


def start(model="llama", **settings):
    return LLM(models.path(model), **{"max_beam_width": 8, "max_seq_len": 512} | settings)


def params(width=1, **fields):
    return SamplingParams(**Request(None, width, **fields).fields)


def tokens(result):
    return [output.token_ids for output in result.outputs]


def assert_idle(llm):
    engine = llm._engine
    assert not engine.scheduler.running and not engine.scheduler.waiting
    assert engine.cache.free == engine.cache.capacity
    assert sorted(engine.scheduler.free_slots) == list(range(llm._limits.max_batch_size))


def record_passes(llm, monkeypatch):
    """A list that gets the spans of each forward pass."""
    passes, forward = [], llm._engine._model.forward
    monkeypatch.setattr(
        llm._engine._model, "forward", lambda spans, cache: (passes.append(spans), forward(spans, cache))[1]
    )
    return passes

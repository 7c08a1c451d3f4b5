"""A large catalogue or a second model reaches each rank once, and goes when its holder lets go."""

import gc
import pickle
import time
import uuid
from unittest import mock

import pytest

from tensorrt_llm_ext.processors import Choice, Shared, register, registry, sharing
from tests.harness import oracle
from tests.harness.ranks import on_every_rank
from tests.harness.requests import Request, answer_of, generate, sampling_params

from . import named_processors
from .named_processors import ITEMS, FromTable, Table
from .test_processors_on_ranks import sampling_ranks
from .test_retrieval import PROMPT, retrieved


def sent(llm, processor):
    """The answer, and the bytes of the request's params."""
    fields = Request(PROMPT, 4, max_tokens=6, logits_processor=processor).fields
    result = llm.generate_async(PROMPT, sampling_params(llm, **fields))
    return answer_of(result), len(pickle.dumps(result.sampling_params))


def take_loads():
    found, named_processors.loads[:] = sorted(named_processors.loads), []
    return found


def still_mapped(names):
    gc.collect()
    with open("/proc/self/maps") as maps:
        return any(name in line for line in maps for name in names)


def use_then_drop(llm, seen):
    choice, table = Choice(ITEMS, renormalize=False), Shared(Table(9))
    processors = [choice, choice.without(seen), FromTable(table), FromTable(table)]
    register(name := uuid.uuid4().hex, FromTable(Table(7)))
    processors += [registry.make(name, {})] * 2
    on_every_rank(take_loads)
    answers = [sent(llm, processor) for processor in processors]
    names = [each.address.name for each in (choice.catalogue.layers[0].reference(), table._reference)]
    loaded, held = on_every_rank(take_loads), on_every_rank(still_mapped, names)
    del choice, table, processors
    for _ in range(20):
        generate(llm, [Request(PROMPT, 4, max_tokens=2)])  # the loops' variables hold the last request
        if not any(left := on_every_rank(still_mapped, names)):
            break
        time.sleep(0.1)
    return answers, loaded, held, left


@pytest.mark.covers("logits_processors")
def test_large_objects_cross_once_and_are_freed(engines, trtllm_host, ranks):
    seen = [output.token_ids[:-1] for output in retrieved(ITEMS, 4)]
    answers, loaded, held, left = engines.get(trtllm_host, **ranks).call(use_then_drop, seen)
    (whole, pruned, *forced), sizes = zip(*answers, strict=True)
    oracle.assert_same(whole, retrieved(ITEMS, 4))
    oracle.assert_same(pruned, retrieved([item for item in ITEMS if item not in seen], 4))
    assert [answer.tokens[0] for answer in forced] == [[9] * 6] * 2 + [[7] * 6] * 2
    assert max(sizes) < 4000 < len(pickle.dumps(Choice(ITEMS))) / 20
    assert loaded == [[7, 9] if rank in sampling_ranks(ranks) else [] for rank in range(2)]
    assert all(held[rank] for rank in sampling_ranks(ranks)) and not any(left)


def as_if_on_two_machines(llm):
    from tensorrt_llm_ext.patches.logits_processors import requests

    elsewhere = sharing.Reference(sharing.publish(None).address._replace(name="another machine's"))
    assert not requests._can_map(elsewhere)
    with mock.patch.object(requests, "_near_sessions", set()):
        return [sent(llm, each) for each in (Choice(ITEMS, renormalize=False), FromTable(Shared(Table(3))))]


@pytest.mark.parametrize("ranks", ["tp2"], indirect=True)
def test_they_travel_whole_to_ranks_that_cannot_map_them(engines, trtllm_host, ranks):
    (found, size), (forced, _) = engines.get(trtllm_host, **ranks).call(as_if_on_two_machines)
    oracle.assert_same(found, retrieved(ITEMS, 4))
    assert size > 80_000 and forced.tokens[0] == [3] * 6


def test_a_shared_object_serves_on_every_host(engines, host):
    request = Request(PROMPT, max_tokens=2, logits_processor=FromTable(Shared(Table(4))))
    assert engines.get(host).generate([request])[0].tokens == [[4, 4]]


def test_a_reference_that_outlives_its_file_unpickles_and_fails_when_used():
    stale = pickle.dumps(sharing.publish("gone"))
    successor = sharing.publish("in its descriptor")
    reference = pickle.loads(stale)
    assert reference.address.path == successor.address.path
    with pytest.raises(FileNotFoundError, match="no longer holds"):
        _ = reference.value


def test_past_the_limit_of_files_an_object_travels_whole(monkeypatch):
    monkeypatch.setattr(sharing, "MAX_FILES", 0)
    with sharing.referring() as made:
        assert pickle.loads(pickle.dumps(Shared("whole"))).value == "whole" and not made

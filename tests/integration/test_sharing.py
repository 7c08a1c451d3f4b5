"""A large catalogue or a second model reaches each rank once, and goes when its holder lets go."""

import gc
import os
import pickle
import time
import uuid
from unittest import mock

import pytest

from tensorrt_llm_ext.processors import Choice, Shared, courier, register, registry, sharing
from tests.harness import oracle
from tests.harness.ranks import number, on_every_rank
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


def kinds_held(names):
    gc.collect()
    return [type(found).__name__ for name in names if (found := sharing._contents.get(name))]


def move_away(is_away):
    """The ranks after the first then look for the caller's files in vain, as on another machine."""
    sharing.os = mock.Mock(wraps=os, readlink=lambda _: "another file") if is_away and number() else os
    courier._CHUNK_BYTES = 2**20 if is_away else 2**26


def use_then_drop(llm, seen, is_far):
    from tensorrt_llm_ext.patches.logits_processors import requests

    on_every_rank(move_away, is_far)
    for each in requests._couriers.values():  # what it has learnt of the ranks no longer holds
        each._far = set(each._others)
    try:
        return _use_then_drop(llm, seen)
    finally:
        on_every_rank(move_away, False)


def _use_then_drop(llm, seen):
    choice, table = Choice(ITEMS, renormalize=False), Shared(Table(9))
    processors = [choice, choice.without(seen), FromTable(table), FromTable(table)]
    register(name := uuid.uuid4().hex, FromTable(Table(7)))
    processors += [registry.make(name, {})] * 2
    on_every_rank(take_loads)
    answers = [sent(llm, processor) for processor in processors]
    names = [each.address.name for each in (choice.catalogue.layers[0].reference(), table._reference)]
    loaded, held = on_every_rank(take_loads), on_every_rank(kinds_held, names)
    del choice, table, processors
    for _ in range(20):
        generate(llm, [Request(PROMPT, 4, max_tokens=2)])  # the loops' variables hold the last request
        if not any(left := on_every_rank(kinds_held, names)):
            break
        time.sleep(0.1)
    return answers, loaded, held, left


@pytest.mark.covers("logits_processors")
@pytest.mark.parametrize("is_far", [False, True], ids=["one machine", "two machines"])
def test_large_objects_cross_once_and_are_freed(engines, trtllm_host, ranks, is_far):
    seen = [output.token_ids[:-1] for output in retrieved(ITEMS, 4)]
    answers, loaded, held, left = engines.get(trtllm_host, **ranks).call(use_then_drop, seen, is_far)
    (whole, pruned, *forced), sizes = zip(*answers, strict=True)
    oracle.assert_same(whole, retrieved(ITEMS, 4))
    oracle.assert_same(pruned, retrieved([item for item in ITEMS if item not in seen], 4))
    assert [answer.tokens[0] for answer in forced] == [[9] * 6] * 2 + [[7] * 6] * 2
    assert max(sizes) < 4000 < len(pickle.dumps(Choice(ITEMS))) / 20
    assert loaded == [[(7, False), (9, False)] if rank in sampling_ranks(ranks) else [] for rank in range(2)]
    assert held == [["Mapped"] * 2, ["Contents" if is_far else "Mapped"] * 2] and not any(left)


class Unreadable:
    def __init__(self, rank):
        self.rank = rank

    def __setstate__(self, state):
        if number() == state["rank"]:
            raise MemoryError("no room")


@pytest.mark.parametrize("ranks", ["tp2"], indirect=True)
def test_an_object_that_a_rank_cannot_load_ends_its_request_alone(engines, trtllm_host, ranks):
    def serve(llm):
        values = map(Shared, (Unreadable(0), Unreadable(1), Table(3)))
        return generate(
            llm, [Request(PROMPT, max_tokens=2, logits_processor=FromTable(each)) for each in values]
        )

    *failed, good = engines.get(trtllm_host, **ranks).call(serve)
    for rank, answer in enumerate(failed):
        assert f"Rank {rank} can't load a shared object: MemoryError: no room" in answer.error
    assert good.tokens == [[3, 3]]


def as_if_in_another_container(llm):
    from tensorrt_llm_ext.patches.logits_processors import requests

    elsewhere = sharing.Reference(sharing.publish(None).address._replace(name="another container's"))
    assert not requests._first_can_map(elsewhere)
    with mock.patch.object(requests, "_near_sessions", set()):
        return [sent(llm, each) for each in (Choice(ITEMS, renormalize=False), FromTable(Shared(Table(3))))]


@pytest.mark.parametrize("ranks", ["tp2"], indirect=True)
def test_they_travel_whole_to_a_first_rank_that_cannot_map_them(engines, trtllm_host, ranks):
    (found, size), (forced, _) = engines.get(trtllm_host, **ranks).call(as_if_in_another_container)
    oracle.assert_same(found, retrieved(ITEMS, 4))
    assert size > 80_000 and forced.tokens[0] == [3] * 6


def test_a_shared_object_serves_on_every_host(engines, host):
    request = Request(PROMPT, max_tokens=2, logits_processor=FromTable(Shared(Table(4))))
    assert engines.get(host).generate([request])[0].tokens == [[4, 4]]


def test_the_embedded_host_checks_a_processor_without_pickling_what_is_shared(llm):
    table = Table(4)
    with mock.patch.object(Table, "__reduce_ex__", side_effect=TypeError("it was pickled")):
        shared, bare = generate(
            llm,
            [
                Request(PROMPT, max_tokens=2, logits_processor=FromTable(each))
                for each in (Shared(table), table)
            ],
        )
    assert shared.tokens == [[4, 4]] and "it was pickled" in bare.error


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

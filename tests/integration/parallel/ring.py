"""Passes the sampler's messages round a ring of MPI ranks, without TensorRT-LLM. Run it under mpirun.

The last rank samples, as the last pipeline stage does. Rank 0 writes what every rank saw to the given file.
"""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from mpi4py import MPI
from mpi4py.util import pkl5

from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.beams.searcher import BeamSearcher, Entry
from tensorrt_llm_ext.patches import single_step_greedy

WORLD = pkl5.Intracomm(MPI.COMM_WORLD)  # what upstream sends with
SAMPLES = WORLD.rank == WORLD.size - 1
VOCAB_SIZE = 30
#: Width, prompt length, most new tokens and end token, in the order of arrival. Three run at a time.
REQUESTS = [(4, 5, 60, None), (4, 9, 20, 0), (2, 3, 7, 0), (3, 4, 9, 0), (4, 2, 12, None), (2, 8, 1, None)]


def round_the_ring(message):
    if not SAMPLES:
        message = WORLD.recv(source=(WORLD.rank - 1) % WORLD.size)
    if WORLD.rank != WORLD.size - 2:
        WORLD.isend(message, dest=(WORLD.rank + 1) % WORLD.size).wait()
    return message


def search_beams():
    searcher = BeamSearcher(3, 4, 80, torch.device("cpu"))
    searches = [Search(SearchOptions(width, width, end), *lengths) for width, *lengths, end in REQUESTS]
    waiting, by_slot, steps, sizes = list(searches), {}, [], {}
    generator = torch.Generator().manual_seed(0)
    while waiting or by_slot:
        for slot in range(3):
            if waiting and slot not in by_slot:
                by_slot[slot] = waiting.pop(0)
        for width in sorted({search.options.width for search in by_slot.values()}):
            chosen = [(search, slot) for slot, search in by_slot.items() if search.options.width == width]
            entries = [Entry(search, slot, index * width) for index, (search, slot) in enumerate(chosen)]
            step = None
            if SAMPLES:
                logits = 3 * torch.randn(len(entries) * width, VOCAB_SIZE, generator=generator)
                step = searcher.step(logits, entries)
            step = round_the_ring(step)
            if not SAMPLES:
                searcher.follow(entries, step.sources())
            step.deliver([entry.search for entry in entries])
            sizes.setdefault((len(entries), width), set()).add(len(pickle.dumps(step)))
            steps.append((searcher.state.table.tolist(), [search.done for search in searches]))
        by_slot = {slot: search for slot, search in by_slot.items() if not search.done}
    return {"steps": steps, "sizes": sizes, "outputs": [search.outputs() for search in searches]}


def hand_over(**fields):
    """A state of TorchSampler's shape, whose `fields` only the last rank knows, after the ring."""
    table = torch.arange(3 * 2 * 6).view(3, 2, 6) * SAMPLES
    sampler = SimpleNamespace(get_cache_indirection=lambda: table)
    state = SimpleNamespace(host=None, single_step_greedy=False, use_host_stop_criteria=False)
    requests = [SimpleNamespace(py_seq_slot=slot, max_beam_num_tokens=3) for slot in (2, 0)]
    state.scheduled_requests = SimpleNamespace(all_requests=lambda: requests)
    state.beam_history_builders = None
    if SAMPLES:
        vars(state).update(fields, host=SimpleNamespace(new_tokens=[7, 8]))
        single_step_greedy.pack(sampler, state)
    state.host = round_the_ring(state.host)
    single_step_greedy.unpack(sampler, state)
    builders = state.beam_history_builders
    return {
        "flags": (state.single_step_greedy, state.use_host_stop_criteria),
        "histories": builders and [builder and builder() for builder in builders],
        "table": table[[2, 0], :, :4].tolist(),
        "host": set(vars(state.host)),
    }


if __name__ == "__main__":
    once = iter(["a history"])
    seen = WORLD.gather(
        {
            "beams": search_beams(),
            "plain": hand_over(),
            "greedy": hand_over(single_step_greedy=True),
            "host_stop": hand_over(use_host_stop_criteria=True),
            "builders": hand_over(beam_history_builders=[None, lambda: next(once)]),
        }
    )
    if WORLD.rank == 0:
        Path(sys.argv[1]).write_bytes(pickle.dumps(seen))

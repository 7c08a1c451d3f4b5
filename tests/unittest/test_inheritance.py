"""Each beam reads its own history through the block offsets, and the kernels do as the reference does.

    compute-sanitizer python -m pytest tests/unittest/test_inheritance.py -k kernels_equal

with PYTORCH_NO_CUDA_MEMORY_CACHING=1 checks the same cases for bad accesses.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrt_llm_ext.beams.inheritance import Inheritance, Place
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.state import BeamState
from tensorrt_llm_ext.patches.mixed_widths.start import _pools

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
#: Layers and heads of each pool.
POOLS = [(2, 3), (1, 1)]


@dataclass
class Case:
    block_size: int
    #: Width, prompt length, and whether each beam has a last prompt block of its own, as with block reuse.
    requests: list
    steps: int
    seed: int
    head_size: int = 4


def cases(max_width, max_steps):
    request = st.tuples(st.integers(2, max_width), st.integers(1, 40), st.booleans())
    requests = st.lists(request, min_size=1, max_size=3)
    sizes, seeds = st.sampled_from([1, 4, 32]), st.integers(0, 2**31)
    return st.builds(Case, sizes, requests, st.integers(1, max_steps), seeds, st.sampled_from([2, 128]))


class Engine:
    """A paged cache, and passes that write a value that tells each position's whole history."""

    def __init__(self, case, device):
        self.case, self.rng = case, np.random.default_rng(case.seed)
        size, max_len = case.block_size, 41 + case.steps
        self.columns = -(-max_len // size)
        total = sum(width for width, *_ in case.requests) * self.columns
        self.pools = [
            torch.full((total, layers, 2, heads, size, case.head_size), torch.nan, device=device)
            for layers, heads in POOLS
        ]
        max_width = 2 ** max(width for width, *_ in case.requests).bit_length() - 1
        self.state = BeamState(len(case.requests) + 1, max_width, max_len, device)
        self.inheritance = Inheritance(self.state, self.pools)
        self.inheritance.lanes.fill_(max_width - 1)  # what the slots' last requests left
        blocks = iter(self.rng.permutation(total))
        self.lanes, self.histories = [], []
        for slot, (width, prompt_len, own_last_block) in enumerate(case.requests, 1):
            lanes = np.array([[next(blocks) for _ in range(self.columns)] for _ in range(width)])
            shared = (prompt_len - own_last_block) // size
            lanes[:, :shared] = lanes[0, :shared]
            prompt = self.rng.random(prompt_len).tolist()
            for position, value in enumerate(prompt):
                self.write(self.offsets_of(lanes[:1])[:, 0], position, value)
            self.lanes.append(lanes)
            self.histories.append([prompt] * width)
            self.state.reset([(slot, SearchOptions(width, width), prompt_len, case.steps)])

    def offsets_of(self, lanes):
        """[pools, lanes, key or value, columns]"""
        return np.stack([lanes[:, None] * 2 * layers + np.arange(2)[:, None] for layers, _ in POOLS])

    def cells(self, offsets, positions):
        """For one row: each pool's blocks, the index of its cells, and what is added to a value there."""
        for pool, own, (layers, heads) in zip(self.pools, offsets, POOLS, strict=True):
            blocks = own[:, positions // self.case.block_size] + 2 * np.arange(layers)[:, None, None]
            index = torch.as_tensor(blocks), slice(None), torch.as_tensor(positions % self.case.block_size)
            added = torch.arange(layers * 2 * heads * self.case.head_size, device=pool.device)
            yield pool.flatten(0, 2), index, added.view(layers, 2, 1, heads, -1)

    def write(self, offsets, position, value):
        for blocks, index, added in self.cells(offsets, np.array([position])):
            blocks[index] = value + added.float()

    def step(self, inherit):
        """Some requests choose parents, and run in a pass among plain rows. Returns the block offsets."""
        places, rows = [], []
        for request in self.rng.permutation(len(self.lanes))[: self.rng.integers(1, 4)].tolist():
            histories, slot = self.histories[request], request + 1
            width, steps = len(histories), len(histories[0]) - self.case.requests[request][1]
            parents = self.rng.integers(self.rng.integers(1, width + 1), size=width) * (steps > 0)
            if steps and self.rng.random() < 0.3:
                parents = self.rng.permutation(width)
            self.histories[request] = [[*histories[parent], self.rng.random()] for parent in parents]
            chosen = (
                torch.tensor(values, device=self.state.device) for values in ([slot], [parents.tolist()])
            )
            self.state.advance_table(*chosen, steps)
            rows += [np.zeros(self.columns, int)] * self.rng.integers(2)
            places.append(Place(slot, len(rows), width))
            rows += list(self.lanes[request])
        before = self.offsets_of(np.array([*rows, rows[0]]))
        offsets = torch.tensor(before, dtype=torch.int32, device=self.state.device)
        inherit(self.inheritance, offsets, tuple(places))
        after = offsets.cpu().numpy()
        beam_rows = [row + beam for _, row, width in places for beam in range(width)]
        assert (np.delete(after, beam_rows, 1) == np.delete(before, beam_rows, 1)).all()
        self.inherited = [pool.clone() for pool in self.pools]
        for act in (self.write_newest, self.check):
            for slot, row, _ in places:
                for beam, history in enumerate(self.histories[slot - 1]):
                    act(after[:, row + beam], history)
        return after

    def write_newest(self, offsets, history):
        self.write(offsets, len(history) - 1, history[-1])

    def check(self, offsets, history):
        for blocks, index, added in self.cells(offsets, np.arange(len(history))):
            assert torch.equal(
                blocks[index], added + torch.tensor(history, device=added.device)[:, None, None]
            )


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(cases(max_width=6, max_steps=30))
def test_each_beam_reads_its_own_history(case):
    engine = Engine(case, torch.device("cpu"))
    for _ in range(case.steps):
        engine.step(Inheritance.in_torch)


def test_a_pool_of_layers_without_attention_keeps_its_place():
    stored = torch.arange(2 * 2 * 8.0).view(2, 2, 8)
    cache = SimpleNamespace(num_pools=2, tokens_per_block=4, head_dim=2, num_kv_heads_per_layer=[0, 1])
    cache.kv_cache_pool_mapping = torch.tensor([[0, 0], [1, 0]])
    cache.impl = SimpleNamespace(get_primary_pool_data=[torch.empty(2, 2, 0), stored].__getitem__)
    state = BeamState(1, 2, 4, torch.device("cpu"))
    state.reset([(0, SearchOptions(2, 2), 3, 1)])
    state.advance_table(torch.tensor([0]), torch.tensor([[0, 0]]), 0)
    offsets = torch.tensor([[99] * 4, range(4)], dtype=torch.int32).view(2, 2, 2, 1)
    Inheritance(state, _pools(cache))(offsets, (Place(0, 0, 2),))
    assert stored[1, 0].tolist() == [0, 1, 2, 3, 4, 5, 22, 23]


def test_only_what_differs_is_copied():
    pool = torch.arange(3 * 2 * 8.0).view(3, 1, 2, 1, 8, 1).repeat(1, 1, 1, 1, 1, 2)
    state = BeamState(1, 3, 8, torch.device("cpu"))
    state.reset([(0, SearchOptions(3, 3), 2, 6)])
    inheritance, copied = Inheritance(state, [pool]), []
    for step, parents in enumerate([[0, 0, 0], [2, 0, 1], [0, 0, 1], [1, 1, 2]]):
        state.advance_table(torch.tensor([0]), torch.tensor([parents]), step)
        before = pool.copy_(torch.rand_like(pool)).clone()
        inheritance(torch.arange(6, dtype=torch.int32).view(1, 3, 2, 1), (Place(0, 0, 3),))
        copied.append((pool != before)[:, 0, 0, 0, :, 0].nonzero()[:, 1].tolist())
    # The prompt, twice. Nothing for a permutation. All that was generated. Then only what siblings wrote.
    assert copied == [[0, 1, 0, 1], [], [2, 3], [4]]


@pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA")
@settings(derandomize=True, database=None, deadline=None, max_examples=6 if INTERPRETED else 25)
@given(cases(5, 12) if INTERPRETED else st.one_of(cases(8, 40), cases(130, 4)))
def test_the_kernels_equal_the_reference(case):
    from tensorrt_llm_ext.kernels.inherit import TritonInheritance

    device = torch.device("cpu" if INTERPRETED else "cuda")
    ours, reference = Engine(case, device), Engine(case, device)
    kernels = TritonInheritance(ours.inheritance)
    for _ in range(case.steps):
        assert (ours.step(kernels) == reference.step(Inheritance.in_torch)).all()
        for found, expected in zip(ours.inherited, reference.inherited, strict=True):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_the_kernels_in_tritons_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "kernels_equal",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-4000:]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_device_is_not_waited_for():
    engine = Engine(Case(32, [(8, 20, False), (3, 7, True)], 8, 0), torch.device("cuda"))

    def without_waiting(inheritance, offsets, places):
        torch.cuda.set_sync_debug_mode("error")
        try:
            inheritance(offsets, places)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for _ in range(8):
        engine.step(without_waiting)

"""The blocks of one attention window: who holds them, the reuse tree, and eviction.

After `WindowBlockManager` in batch_manager/kvCacheManager.cpp, less priorities and host offloading.
"""

import random
from collections import Counter, OrderedDict
from typing import NamedTuple

from ..errors import check


class BlockKey(NamedTuple):
    tokens: tuple
    extras: tuple = ()  # (hash, offset into the span) of each multimodal span that touches the block
    salt: int | None = None
    adapter: int | None = None

    def shared_prefix(self, other):
        if self[1:] != other[1:]:
            return 0
        pairs = list(zip(self.tokens, other.tokens, strict=False))
        return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))


def block_keys(request, length, block_size, partial):
    """The keys of the blocks that hold the first `length` tokens of beam 0."""
    tokens = request.get_tokens(0)[: length if partial else length - length % block_size]
    spans = request.multimodal_hashes, request.multimodal_positions, request.multimodal_lengths
    # Lists that do not pair up are dropped, and blocks then match on token ids alone.
    spans = list(zip(*spans, strict=True)) if all(spans) and len(set(map(len, spans))) == 1 else []
    keys = []
    for start in range(0, len(tokens), block_size):
        block = tuple(tokens[start : start + block_size])
        check(all(len(digest) == 8 for digest, _, _ in spans), "a multimodal hash has eight integers")
        extras = tuple(
            (tuple(digest), max(start - position, 0))
            for digest, position, size in spans
            if start + len(block) > position and start < position + size
        )
        keys.append(BlockKey(block, extras, request._cache_salt_id, request.lora_task_id))
    return keys


class Block:
    __slots__ = ("children", "id", "key", "owner", "parent", "place", "refs")

    def __init__(self, id, place=None):
        self.id, self.place, self.refs, self.children = id, place, 0, {}
        self.key = self.parent = self.owner = None

    def leave_tree(self):
        """Takes this block, and every block that continues it, out of the reuse tree."""
        if self.parent is not None:
            self.parent.children.pop(self.key, None)
        pending = [self]
        while pending:
            block = pending.pop()
            pending.extend(block.children.values())
            block.parent, block.children = None, {}


class Sequence:
    def __init__(self, length, width, windows):
        self.length, self.width = length, width
        self.blocks = {window: [[] for _ in range(width)] for window in windows}  # window: [beam][position]
        self.detached = 0  # blocks that slid out of the window; one count for all windows
        self.reusable = True  # false once another sequence takes one of those
        self.offsets = None  # as the manager hands them out; kept until a block comes or goes


def _scattered(count):
    """Blocks whose ids are not their places in the pool, as is so once blocks have been offloaded."""
    cycle = random.Random(0).sample(range(count), count)
    places = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return [Block(id, places[id]) for id in range(count)]


class WindowBlocks:
    def __init__(self, window, count, block_size, sliding, partial_reuse, copy_on_partial_reuse):
        self.window, self.count, self.block_size, self.sliding = window, count, block_size, sliding
        self._partial_reuse, self._copy_on_partial_reuse = partial_reuse, copy_on_partial_reuse
        self.pools = []
        self._root = Block(-1)
        self.free = OrderedDict.fromkeys(_scattered(count))  # least recently used first
        self.stats = Counter()

    def _take(self, sequence, source=None, tokens=0):
        """A free block, which begins with the first `tokens` of `source`. That may be the block itself."""
        check(self.free, "No free blocks left.")
        block, _ = self.free.popitem(last=False)
        self.stats.update(total=1, new=int(block.key is None))
        block.leave_tree()
        if block.owner not in (None, sequence):
            block.owner.reusable = False
        block.owner = sequence
        if source not in (None, block):
            for pool in self.pools:
                pool.copy(source.place, block.place, tokens)
        self._spoil(block, tokens)
        return block

    def _spoil(self, block, first_token=0):
        for pool in self.pools:
            pool.spoil(block.place, first_token)

    def _drop(self, block, may_be_stored=False):
        block.refs = max(block.refs - 1, 0)
        if not block.refs:
            self.free[block] = None
            if block.parent is None and not may_be_stored:
                self._spoil(block)

    def _append(self, sequence, blocks):
        sequence.offsets = None
        for beam, block in zip(sequence.blocks[self.window], blocks, strict=True):
            block.refs += 1
            beam.append(block)

    def allocate(self, sequence, shared):
        check(len(self.free) >= (1 if shared else sequence.width), "No free blocks left.")
        if shared:
            self._append(sequence, [self._take(sequence)] * sequence.width)
        else:
            self._append(sequence, [self._take(sequence) for _ in range(sequence.width)])

    def _match(self, parent, key):
        """The child of `parent` that best matches `key`, and by how many tokens."""
        if key in parent.children:
            return parent.children[key], len(key.tokens)
        best = None, 0
        for block in parent.children.values() if self._partial_reuse else ():
            available = self._copy_on_partial_reuse or not (block.refs or block.children)
            if available and (matched := block.key.shared_prefix(key)) > best[1]:
                best = block, matched
        return best

    def load(self, sequence, keys, count, limit):
        """Gives `sequence` its `count` prompt blocks, reusing up to `limit` tokens. Returns how many."""
        parent, reused = self._root, 0
        # With several beams the last block is never shared, even when it is full.
        shared = count - (sequence.width > 1)
        for index in range(shared):
            key = keys[index] if index < len(keys) else None
            block, matched = self._match(parent, key) if parent and key else (None, 0)
            if block is None or reused + matched > limit:
                block, parent = self._take(sequence), None
                block.key = key or block.key
                self.stats["missed"] += 1
            else:
                parent = block if matched == self.block_size else None
                if parent is None and (block.refs or block.children):
                    block = self._take(sequence, source=block, tokens=matched)
                    block.key = key
                elif parent is None:
                    block.leave_tree()
                    self._spoil(block, matched)
                self.free.pop(block, None)
                reused += matched
                self.stats["reused"] += 1
            self._append(sequence, [block] * sequence.width)
        if shared < count:
            self.allocate(sequence, shared=False)
            self.stats["missed"] += 1
        return reused

    def store(self, sequence, keys):
        parent, matching = self._root, True
        for key, block in zip(keys, sequence.blocks[self.window][0], strict=False):
            if matching and key in parent.children:
                parent = parent.children[key]
                continue
            matching = False
            if block.parent is not None:
                block.parent.children.pop(block.key, None)
            block.key, block.parent = key, parent
            parent.children.setdefault(key, block)
            parent = block

    def first_missing(self, keys):
        """The tokens up to the end of the first block that the tree lacks. Hashes and salt are left out."""
        parent, tokens = self._root, ()
        for key in keys:
            tokens += key.tokens
            if (parent := parent.children.get(key)) is None:
                return BlockKey(tokens, adapter=key.adapter)
        return None

    def grow(self, sequence):
        while sequence.length - sequence.detached * self.block_size >= self.window + self.block_size:
            check(self.sliding, "only a sliding window loses blocks")
            check(sequence.width == 1, "a block cannot leave the attention window with beamWidth > 1")
            self._drop(sequence.blocks[self.window][0][sequence.detached], may_be_stored=True)
            sequence.detached += 1
        if (sequence.length - 1) % self.block_size == 0:
            self.allocate(sequence, shared=sequence.width == 1)

    def shrink(self, sequence):
        if sequence.length % self.window % self.block_size == 0:
            block = sequence.blocks[self.window][0].pop()
            sequence.offsets = None
            self._drop(block)
            if not block.refs:
                self.free.move_to_end(block, last=False)

    def held_by(self, sequence):
        """One entry for each reference, in the order of allocation."""
        return [block for column in zip(*sequence.blocks[self.window], strict=True) for block in column]

    def release(self, sequence):
        for block in reversed(self.held_by(sequence)[sequence.detached :]):
            self._drop(block)

    def forget(self):
        self._root = Block(-1)

"""What an operator gives to `serve --processors`."""

import math
import traceback

import numpy as np

from tensorrt_llm_ext.processors import Choice, Processor, Shared, register

ITEMS = np.random.default_rng(0).integers(1, 60, (6000, 3)).tolist()
#: Each `Table` that this process has unpickled: its token, and whether the engine's loop waited for it.
loads = []


class Always(Processor):
    def __init__(self, token):
        self.token = token

    def apply(self, state, logits):
        logits[self.token] = math.inf


class Table:
    """Stands for a second model."""

    def __init__(self, token):
        self.tokens = np.full(1_000_000, token)

    def __setstate__(self, state):
        vars(self).update(state)
        in_loop = any(frame.name == "_event_loop_wrapper" for frame in traceback.extract_stack())
        loads.append((int(self.tokens[0]), in_loop))


class FromTable(Processor):
    def __init__(self, table):
        self.table = table

    def apply(self, state, logits):
        table = self.table.value if isinstance(self.table, Shared) else self.table
        logits[int(table.tokens[-1])] = math.inf


register("always", Always)
register("sevens", FromTable(Table(7)))
register("items", Choice(ITEMS))

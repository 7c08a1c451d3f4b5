"""Copies of upstream's source in which every name stays, and one thing has another meaning.

Each edit finds its place by names in the syntax tree. In a template, `{}` stands for what was there.
"""

import ast
from dataclasses import dataclass, field

from .sources import EXECUTOR, Copy

ENGINE, LOOP, CACHE = (f"{EXECUTOR}{name}.py" for name in ("model_engine", "py_executor", "resource_manager"))
INPUTS = "_prepare_tp_inputs"


@dataclass
class Mutant:
    file: str
    function: str
    #: The call whose first argument is rewritten, or with `whole` that call itself. The last one counts.
    call: str | None
    #: An expression; or with no `call`, a statement that goes first in the function.
    template: str
    whole: bool = False
    #: For `EnginePool.get`.
    arguments: dict = field(default_factory=dict)
    #: Whether upstream alone still gives the right tokens.
    same_to_upstream: bool = True

    def copy_in(self, folder):
        copy = Copy(folder)
        tree = ast.parse(copy.read(self.file))
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        assert sum(self._edit(each) for each in functions if each.name == self.function), self
        copy.write(self.file, ast.unparse(tree))
        return copy

    def _edit(self, function):
        if self.call is None:
            function.body.insert(0, ast.parse(self.template).body[0])
            return True
        calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
        calls = [each for each in calls if f".{ast.unparse(each.func)}".endswith(f".{self.call}")]
        for call in sorted(calls, key=lambda each: each.lineno)[-1:]:
            new = ast.parse(self.template.format(ast.unparse(call if self.whole else call.args[0])))
            if self.whole:
                call.func, call.args, call.keywords = ast.parse("lambda x: x").body[0].value, [], []
            call.args[:1] = [new.body[0].value]
        return bool(calls)


_IN_TURN = {"disable_overlap_scheduler": True}
_SPAWNED, _TP2, _PP2 = {"spawn": True}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
_CACHED, _SLOT = "num_cached_tokens_per_seq.append", "previous_batch_indices.append"
_FORWARD = (ENGINE, "forward", None)
_RING = (LOOP, "_executor_loop_pp", "isend_object")
_HOST_FIELDS = "('new_tokens', 'log_probs', 'finish_reasons', 'first_finish_reasons', 'logprobs_state')"

# fmt: off
CHANGES_OF_MEANING = {
    # Positions
    "negative_ids_are_padding": Mutant(ENGINE, INPUTS, _CACHED, "{} if request.py_request_id >= 0 else 1"),
    "one_cached_token_too_few": Mutant(ENGINE, INPUTS, _CACHED, "max(1, {} - 1)", same_to_upstream=False),
    "one_too_few_in_high_slots": Mutant(
        ENGINE, INPUTS, _CACHED, "{} - ((request.py_batch_idx or 0) >= self.get_max_num_sequences())"
    ),
    # Slots. A row has its request's slot, and only its `py_batch_idx` leads to its own token.
    "slot_by_its_other_name": Mutant(ENGINE, INPUTS, _SLOT, "request.py_seq_slot", arguments=_SPAWNED),
    "slots_wrap_round": Mutant(
        ENGINE, INPUTS, _SLOT, "{} % self.get_max_num_sequences()", arguments=_SPAWNED
    ),
    "slots_are_clamped": Mutant(
        ENGINE, INPUTS, _SLOT, "min({}, self.get_max_num_sequences() - 1)", arguments=_SPAWNED | _TP2
    ),
    "newest_token_from_the_list": Mutant(
        ENGINE, INPUTS, "get_last_tokens", "request.get_tokens(beam)[-1]", whole=True, arguments=_IN_TURN
    ),
    # Block layout
    "tables_sent_again": Mutant(
        ENGINE, INPUTS, "attn_metadata.prepare",
        "({}, kv_cache_manager and attn_metadata.kv_cache_block_offsets[:, :attn_metadata.num_seqs].copy_("
        "kv_cache_manager.host_kv_cache_block_offsets[:, :attn_metadata.num_seqs]))", whole=True,
    ),
    "tables_filled_one_by_one": Mutant(
        CACHE, "copy_batch_block_offsets", "impl.copy_batch_block_offsets",
        "[self.impl.copy_batch_block_offsets(self.host_kv_cache_block_offsets, [each], beam_width, "
        "num_context + row * beam_width) for row, each in enumerate(request_ids[num_context:])]", whole=True,
    ),
    "heads_counted_in_halves": Mutant(
        f"{EXECUTOR}_util.py", "create_py_executor_instance", None,
        "(lambda cache: vars(cache).update(head_dim=cache.head_dim // 2, num_kv_heads_per_layer="
        "[2 * each for each in cache.num_kv_heads_per_layer]))"
        "(resources[ResourceManagerType.KV_CACHE_MANAGER])",
    ),
    # The order of rows
    "rows_sorted_by_id": Mutant(
        *_FORWARD, "scheduled_requests.generation_requests.sort(key=lambda each: each.py_request_id)"
    ),
    "rows_reversed": Mutant(
        *_FORWARD, "scheduled_requests.generation_requests.reverse()", arguments=_IN_TURN
    ),
    "padding_goes_first": Mutant(
        f"{EXECUTOR}cuda_graph_runner.py", "_get_padded_batch", "generation_requests.extend",
        "batch.generation_requests.__setitem__(slice(0), {}) or []",
    ),
    # Embeddings
    "lookup_bypasses_the_module": Mutant(
        "_torch/models/modeling_llama.py", "forward", "self.embed_tokens",
        "self.embed_tokens.weight[input_ids.long().clamp(max=self.embed_tokens.num_embeddings - 1)]",
        whole=True,
    ),
    # The ring
    "ring_sends_known_fields": Mutant(
        *_RING, "(lambda host: type(host)(**dict(each for each in vars(host).items() if each[0] in "
        + _HOST_FIELDS + ")))({})", arguments=_PP2,
    ),
    "earlier_stage_takes_the_first_beam": Mutant(
        ENGINE, INPUTS, "get_last_tokens",
        "{} if self.mapping.is_last_pp_rank() else request.get_tokens(0)[-1]", whole=True, arguments=_PP2,
    ),
}

HARMLESS = {
    "another_log_level": Mutant(
        LOOP, "shutdown", "logger.error", "logger.warning('hung')", whole=True,
        arguments=_SPAWNED | {"orchestrator_type": "rpc"},
    ),
    "slot_made_an_int": Mutant(ENGINE, INPUTS, _SLOT, "int({})"),
    "ring_sends_a_copy": Mutant(*_RING, "__import__('copy').copy({})", arguments=_PP2),
}
# fmt: on

"""`LlmRequest`, after batch_manager/llmRequest.h and the names that nanobind gives it."""

import copy
import enum
import operator
import pickle

from ..errors import check, in_bounds
from .executor import (
    MAX_BEAM_WIDTH_ARRAY_LENGTH,
    FinishReason,
    RequestPerfMetrics,
    RequestStage,
    Result,
)
from .runtime import LlmRequestState as State
from .runtime import steady_clock_now
from .values import copied, float32, integer, integer_rows, integers, optional, unsigned64

LlmRequestType = enum.Enum(
    "LlmRequestType",
    "LLMREQUEST_TYPE_CONTEXT_AND_GENERATION LLMREQUEST_TYPE_CONTEXT_ONLY LLMREQUEST_TYPE_GENERATION_ONLY",
    start=0,
)

_WRITABLE = """request_id prompt_len max_new_tokens sampling_config state streaming end_id pad_id seq_slot
    max_sent_token_len decoding_iter draft_logits lora_config lora_weights guided_decoding_params
    context_phase_params is_dummy_request""".split()  # noqa: SIM905
_READ_ONLY = """prompt_embedding_table prompt_vocab_size multimodal_embedding multimodal_hashes
    multimodal_positions multimodal_lengths mrope_rotary_cos_sin mrope_position_deltas bad_words_list
    stop_words_list embedding_bias lora_task_id lookahead_config position_ids return_log_probs
    return_context_logits return_generation_logits return_perf_metrics log_probs cum_log_probs
    orig_prompt_len prepopulated_prompt_len llm_request_type parent_request_id cache_salt_id""".split()  # noqa: SIM905
_HIDDEN = """tokens last_tokens finish_reasons chunk_size position draft_tokens exclude_input
    return_all_tokens use_draft_model sequence_index finals children metrics""".split()  # noqa: SIM905
_SLOTS = (*_WRITABLE, *(f"_{name}" for name in _READ_ONLY + _HIDDEN))
# Accepted by the constructor, and without effect on what the stand-in runs.
_IGNORED = """kv_cache_retention_config logits_post_processor apply_logits_post_processor_batched
    encoder_input_tokens return_encoder_output client_id priority""".split()  # noqa: SIM905


def _in_state(*states):
    return property(lambda self: self.state in states)


def _at(items, index):
    """`std::vector::at`: no negative indices."""
    if not 0 <= index < len(items):
        raise IndexError(f"index {index} is out of range for a vector of {len(items)}")
    return items[index]


class LlmRequest:
    # Upstream copies a request's __dict__, in which the native fields must not appear.
    __slots__ = (*_SLOTS, "__dict__", "__weakref__")
    global_steady_clock_offset = None

    def __init__(self, *args, **kwargs):
        if not (args and isinstance(args[0], LlmRequest)):
            self._construct(*args, **kwargs)
            return
        for name in _SLOTS:
            value = getattr(args[0], name)
            if name in ("sampling_config", "_metrics"):
                value = copy.deepcopy(value)
            setattr(self, name, value if name == "_finals" else copied(value))

    def _construct(
        self,
        request_id,
        max_new_tokens,
        input_tokens,
        sampling_config,
        is_streaming,
        *,
        draft_tokens=None,
        exclude_input_from_output=False,
        llm_request_type=LlmRequestType.LLMREQUEST_TYPE_CONTEXT_AND_GENERATION,
        arrival_time=None,
        **fields,
    ):
        for name in _SLOTS:
            setattr(self, name, None)
        for name, value in fields.items():
            if name not in _IGNORED:
                setattr(self, name if name in _WRITABLE else f"_{name}", value)
        for name in ("_embedding_bias", "_bad_words_list", "_stop_words_list"):
            setattr(self, name, optional(lambda tensor: tensor.unsqueeze(0), getattr(self, name)))
        for name in ("log_probs", "context_logits", "generation_logits", "perf_metrics"):
            setattr(self, f"_return_{name}", bool(fields.get(f"return_{name}")))
        self._multimodal_hashes = optional(integer_rows, self._multimodal_hashes)
        prompt, width = integers(input_tokens), sampling_config.beam_width
        in_bounds(prompt, "the last token of an empty prompt")
        self.request_id, self.max_new_tokens = unsigned64(request_id), integer(max_new_tokens)
        self.sampling_config, self.streaming = copy.deepcopy(sampling_config), is_streaming
        self.prompt_len = self._orig_prompt_len = self.max_sent_token_len = self._chunk_size = len(prompt)
        self.state, self._llm_request_type = State.CONTEXT_INIT, llm_request_type
        self.is_dummy_request = self._use_draft_model = False
        self.decoding_iter = self._position = self._prepopulated_prompt_len = 0
        self._sequence_index = self._children = self._parent_request_id = 0
        self._tokens = [prompt[:] for _ in range(width)]
        self._last_tokens = [prompt[-1]] * width
        self._finish_reasons = [FinishReason.NOT_FINISHED] * width
        self._log_probs, self._cum_log_probs = [[] for _ in range(width)], [0.0] * width
        self._draft_tokens = integers(draft_tokens or [])
        self._exclude_input = exclude_input_from_output
        self._return_all_tokens = is_streaming and width > 1
        self._finals = [False] * ((sampling_config.num_return_sequences or 1) if width == 1 else 1)
        self._metrics = RequestPerfMetrics()
        if self._return_perf_metrics:
            self._metrics.timing_metrics.arrival_time = arrival_time or steady_clock_now()

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot pickle 'LlmRequest' object")

    def remove_lora_tensors(self):
        self.lora_weights = self.lora_config = None

    # Tokens

    def get_num_tokens(self, beam):
        return len(_at(self._tokens, beam))

    def get_token(self, beam, pos):
        return _at(_at(self._tokens, beam), pos)

    def get_tokens(self, beam=None):
        return copied(self._tokens if beam is None else _at(self._tokens, beam))

    def get_unique_tokens(self, beam=None):
        return self.get_tokens(beam)

    def get_last_tokens(self, beam=None):
        if beam is None:
            return self._last_tokens[:]
        in_bounds(0 <= beam < len(self._last_tokens), "the last token of a beam that the request lacks")
        return self._last_tokens[beam]

    def add_new_token(self, token, beam):
        in_bounds(0 <= beam < len(self._last_tokens), "a new token for a beam that the request lacks")
        self._last_tokens[beam] = token = integer(token)
        self._tokens[beam].append(token)
        return len(self._tokens[beam])

    def add_new_tokens(self, beam_tokens):
        self._last_tokens = integers(beam_tokens)
        for beam, token in enumerate(self._last_tokens):
            _at(self._tokens, beam).append(token)

    def set_generated_tokens(self, generated_beam_tokens):
        """Leaves the last tokens as they were."""
        in_bounds(len(generated_beam_tokens) <= len(self._tokens), "tokens for more beams than there are")
        for tokens, generated in zip(self._tokens, integer_rows(generated_beam_tokens), strict=False):
            tokens[self.prompt_len :] = generated

    @property
    def max_beam_num_tokens(self):
        return max(map(len, self._tokens))

    @property
    def max_num_generated_tokens(self):
        return self.max_beam_num_tokens - self.prompt_len

    def will_complete_next_iteration(self):
        return self.max_num_generated_tokens + 1 >= self.max_new_tokens

    def get_beam_width_by_iter(self, for_next_iteration=False):
        settings = self.sampling_config.__values__
        if settings["beam_width_array"] is None:
            return settings["beam_width"]
        (widths,) = self.sampling_config.beam_width_array
        index = max(min(self.decoding_iter + for_next_iteration, MAX_BEAM_WIDTH_ARRAY_LENGTH) - 1, 0)
        in_bounds(index < len(widths), f"entry {index} of beam_width_array")
        return widths[index]

    def check_token_id_range(self, vocab_size):
        check(not self.is_context_finished, "token ids can be checked before prefill only")
        return all(0 <= token < vocab_size for token in self._tokens[0])

    @property
    def draft_tokens(self):
        return self._draft_tokens[:] or None

    @draft_tokens.setter
    def draft_tokens(self, tokens):
        if tokens is not None:
            self._draft_tokens = integers(tokens)

    @property
    def use_draft_model(self):
        return self._use_draft_model

    @use_draft_model.setter
    def use_draft_model(self, value):
        self._use_draft_model = value

    num_draft_tokens = property(lambda self: len(self._draft_tokens))

    def has_draft_tokens(self):
        return bool(self._draft_tokens)

    def get_log_probs(self, beam):
        return _at(self._log_probs, beam)[:]

    def set_log_probs(self, log_probs, beam):
        _at(self._log_probs, beam)[self.prompt_len - self._orig_prompt_len :] = map(float32, log_probs)

    def set_cum_log_prob(self, cum_log_prob, beam):
        _at(self._cum_log_probs, beam)
        self._cum_log_probs[beam] = float32(cum_log_prob)

    # State

    state_value = property(lambda self: self.state.value)
    is_encoder_init_state = _in_state(State.ENCODER_INIT)
    is_context_init_state = _in_state(State.CONTEXT_INIT, State.DISAGG_CONTEXT_INIT_AND_TRANS)
    is_generation_in_progress_state = _in_state(State.GENERATION_IN_PROGRESS, State.GENERATION_TO_COMPLETE)
    is_context_finished = is_generation_in_progress_state
    is_generation_to_complete_state = _in_state(State.GENERATION_TO_COMPLETE)
    is_generation_complete_state = _in_state(State.GENERATION_COMPLETE)
    is_finished = _in_state(State.GENERATION_COMPLETE, State.DISAGG_CONTEXT_TRANS_IN_PROGRESS)
    is_disagg_generation_init_state = _in_state(State.DISAGG_GENERATION_INIT)
    is_disagg_generation_transmission_complete = _in_state(State.DISAGG_GENERATION_TRANS_COMPLETE)
    is_disagg_generation_transmission_in_progress = _in_state(State.DISAGG_GENERATION_TRANS_IN_PROGRESS)
    is_disagg_context_transmission_state = _in_state(State.DISAGG_CONTEXT_TRANS_IN_PROGRESS)
    is_disagg_context_complete_state = _in_state(State.DISAGG_CONTEXT_COMPLETE)
    is_context_only_request = property(lambda self: self._llm_request_type.name.endswith("CONTEXT_ONLY"))
    is_generation_only_request = property(
        lambda self: self._llm_request_type.name.endswith("GENERATION_ONLY")
    )
    is_finished_due_to_length = property(lambda self: set(self._finish_reasons) == {FinishReason.LENGTH})
    is_finished_due_to_cancellation = property(
        lambda self: set(self._finish_reasons) == {FinishReason.CANCELLED}
    )

    @property
    def stage(self):
        if self.is_context_init_state:
            return RequestStage.CONTEXT_IN_PROGRESS
        if self.is_generation_in_progress_state:
            return RequestStage.GENERATION_IN_PROGRESS
        return RequestStage.GENERATION_COMPLETE

    def set_finished_reason(self, finish_reason, beam):
        _at(self._finish_reasons, beam)
        self._finish_reasons[beam] = FinishReason(finish_reason)

    def finish_by_reason(self, finish_reason):
        for beam, reason in enumerate(self._finish_reasons):
            if reason is FinishReason.NOT_FINISHED:
                self.set_finished_reason(finish_reason, beam)
        self.state = State.GENERATION_COMPLETE

    def pause(self, max_input_len):
        """Beams start again from the prompt. A single sequence keeps its tokens, as a longer prompt."""
        kept = 0
        if self.sampling_config.beam_width == 1:
            kept = min(max_input_len, self.max_beam_num_tokens) - self.prompt_len
        self.prompt_len += kept
        self.max_new_tokens -= kept
        for tokens, log_probs in zip(self._tokens, self._log_probs, strict=True):
            del tokens[self.prompt_len :], log_probs[max(kept, 0) :]
        self.state, self.seq_slot = State.CONTEXT_INIT, None
        self._position = self._prepopulated_prompt_len = 0
        self._chunk_size = self.prompt_len

    # Context chunks

    @property
    def context_current_position(self):
        return self._position

    @context_current_position.setter
    def context_current_position(self, position):
        self._position = integer(position)

    @property
    def context_chunk_size(self):
        check(self.is_context_init_state, "the chunk size exists in the context phase only")
        return self._chunk_size

    @context_chunk_size.setter
    def context_chunk_size(self, size):
        check(self.is_context_init_state, "the chunk size exists in the context phase only")
        check(size >= 0, f"the chunk size is negative: {size}")
        self._chunk_size = min(size, self.context_remaining_length)

    context_remaining_length = property(lambda self: self.prompt_len - self._position)
    is_first_context_chunk = property(lambda self: self._position == self._prepopulated_prompt_len)
    is_last_context_chunk = property(lambda self: self._position + self.context_chunk_size == self.prompt_len)

    def move_to_next_context_chunk(self):
        self._position += self.context_chunk_size
        self.context_chunk_size = 0

    def _set_prepopulated_prompt_len(self, prepopulated_prompt_len, kv_tokens_per_block):
        reused = prepopulated_prompt_len
        check(reused < self.prompt_len, f"{reused} reused tokens leave nothing of the prompt")
        self._prepopulated_prompt_len = reused
        if reused > 0:
            end = reused + self.context_chunk_size
            if end < self.prompt_len:
                end -= end % kv_tokens_per_block
            self._position = reused
            self.context_chunk_size = end - reused

    set_prepopulated_prompt_len = _set_prepopulated_prompt_len

    # Children

    is_child = property(lambda self: self._sequence_index > 0)

    def create_child_request(self, child_id):
        check(not self.is_child, "a child request has no children")
        check(self._children + 1 < len(self._finals), "more children than sequences to return")
        self.sampling_config.random_seed = self.sampling_config.random_seed or [0]
        self._children += 1
        child = LlmRequest(self)
        child.request_id, child._parent_request_id = child_id, self.request_id
        child._sequence_index, child.seq_slot = self._children, None
        child.sampling_config.random_seed = [(self.sampling_config.random_seed[0] + self._children) % 2**64]
        return child

    # Results

    def set_exclude_input_from_output(self, exclude):
        self._exclude_input = exclude

    def create_result(self, use_fast_logits=False, mpi_world_rank=0):
        if not (self.is_finished or (self.streaming and self.is_generation_in_progress_state)):
            return None
        self._finals[self._sequence_index] = self.is_finished
        longest = self.max_beam_num_tokens
        if not self.is_finished and longest <= self.max_sent_token_len:
            return None
        if self.streaming:
            start = self._orig_prompt_len if self._return_all_tokens else self.max_sent_token_len
        else:
            start = self._orig_prompt_len if self._exclude_input else 0
        config = self.sampling_config
        beams = min(config.num_return_sequences or config.beam_width, config.beam_width)
        result = Result(
            is_final=all(self._finals),
            is_sequence_final=self.is_finished,
            sequence_index=self._sequence_index,
            output_token_ids=[tokens[start:] for tokens in self._tokens[:beams]],
            finish_reasons=self._finish_reasons[:beams],
            decoding_iter=self.decoding_iter,
        )
        result.__store__("avg_decoded_tokens_per_iter", self.avg_decoded_tokens_per_iter)
        if self._return_log_probs:
            result.cum_log_probs, result.log_probs = self._cum_log_probs[:beams], self._log_probs[:beams]
        if self._return_perf_metrics:
            self._metrics.kv_cache_metrics.kv_cache_hit_rate = self.kv_cache_hit_rate
            result.request_perf_metrics = self._metrics
        self.max_sent_token_len = longest
        return result

    def create_serialized_result(self, use_fast_logits, mpi_world_rank):
        result = self.create_result()
        return (b"", False) if result is None else (pickle.dumps(result), result.is_final)

    # Metrics

    alloc_total_blocks = property(lambda self: self._metrics.kv_cache_metrics.num_total_allocated_blocks)
    alloc_new_blocks = property(lambda self: self._metrics.kv_cache_metrics.num_new_allocated_blocks)
    reused_blocks = property(lambda self: self._metrics.kv_cache_metrics.num_reused_blocks)
    missed_blocks = property(lambda self: self._metrics.kv_cache_metrics.num_missed_blocks)

    @property
    def kv_cache_hit_rate(self):
        return self.reused_blocks / max(self.reused_blocks + self.missed_blocks, 1)

    @property
    def avg_decoded_tokens_per_iter(self):
        return self.max_num_generated_tokens / self.decoding_iter if self.decoding_iter else 0.0

    def set_first_scheduled_time(self):
        timing = self._metrics.timing_metrics
        timing.first_scheduled_time = timing.first_scheduled_time or steady_clock_now()

    def update_perf_metrics(self, iter_counter):
        metrics, now = self._metrics, steady_clock_now()
        if metrics.first_iter is None:
            metrics.first_iter, metrics.timing_metrics.first_token_time = iter_counter, now
        metrics.iter = iter_counter
        if self.is_finished:
            metrics.last_iter, metrics.timing_metrics.last_token_time = iter_counter, now


for _name in _READ_ONLY:
    _read = operator.attrgetter(f"_{_name}")
    _is_vector = _name in (
        "multimodal_hashes",
        "multimodal_positions",
        "multimodal_lengths",
        "position_ids",
        "log_probs",
        "cum_log_probs",
    )
    setattr(
        LlmRequest, _name, property((lambda self, read=_read: copied(read(self))) if _is_vector else _read)
    )


def add_new_tokens_to_requests(requests, tokens, beam_idx):
    check(len(requests) == len(tokens), "one token for each request")
    for request, token in zip(requests, tokens, strict=True):
        request.add_new_token(token, beam_idx)

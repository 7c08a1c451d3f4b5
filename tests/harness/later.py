"""Changes that give a copy of the source one interface each, as it was read in a later version.

They follow `sources.august_2026`, which changes the batch and the sample state. The code here is our own.
"""

from .sources import EXECUTOR, august_2026

ENGINE, LOOP, UTIL = (EXECUTOR + name for name in ("model_engine.py", "py_executor.py", "_util.py"))
SAMPLER, SCHEDULER = (f"{EXECUTOR}{name}/{name}.py" for name in ("sampler", "scheduler"))
CREATOR, REQUEST = EXECUTOR + "py_executor_creator.py", EXECUTOR + "llm_request.py"


def _add(copy, file, owner, members):
    """Later members take the place of earlier ones with their names."""
    copy.replace(file, (rf"^class {owner}\b(?:.*\n)(?:(?:[ )].*)?\n)*", rf"\g<0>{members}\n\n"))


def encoder_requests_are_scheduled(copy):
    members = """
    _two_lists = schedule

    def schedule(self, active_requests, inflight_request_ids):
        encoder_requests, _ = [], (self.max_batch_size, self.max_num_tokens)
        return encoder_requests, *self._two_lists(active_requests, inflight_request_ids)
"""
    _add(copy, SCHEDULER, "BindMicroBatchScheduler", members)
    copy.replace(SCHEDULER, (r"context_requests, generation_requests = self\.micro_batch", r"_, \g<0>"))


def a_scheduler_stands_round_the_usual_one(copy):
    wrapper = """
class MultimodalScheduler:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.schedule_request, self.can_schedule = scheduler.schedule_request, scheduler.can_schedule
"""
    copy.write(SCHEDULER, copy.read(SCHEDULER) + wrapper)
    copy.replace(
        UTIL,
        (r"^from \.scheduler import \(", r"\g<0>MultimodalScheduler, "),
        (r"SimpleScheduler\(capacity_scheduler, mb_scheduler\)", r"MultimodalScheduler(\g<0>)"),
    )


def the_engine_says_how_many_slots(copy):
    copy.replace(
        ENGINE,
        (
            r"^        self\.mapping = mapping\n",
            r"\g<0>        self.max_num_seq_slots = self.batch_size * mapping.pp_size\n",
        ),
    )
    copy.replace(
        UTIL,
        (r"^        max_num_sequences\)$", "        model_engine.max_num_seq_slots)"),
        (
            r"^    decoding_mode = get_decoding_mode\(",
            r"    sampler_args.max_num_sequences = engine.max_num_seq_slots\n\g<0>",
        ),
    )
    copy.replace(SAMPLER, (r"@dataclass\(frozen=True, (kw_only=True\)\n    class Args)", r"@dataclass(\1"))


def the_model_prefers_the_second_cache(copy):
    copy.replace(
        "llmapi/llm_args.py",
        (r"(use_kv_cache_manager_v2): bool = Field\(\s*default=False", r'\1: object = Field(default="auto"'),
    )
    _add(
        copy,
        EXECUTOR + "resource_manager.py",
        "KVCacheManagerV2",
        "    def _augment_tokens_for_block_reuse(self): ...",
    )


def a_pass_has_the_first_requests_width(copy):
    members = """
    py_beam_width = property(lambda self: self.sampling_config.beam_width)

    def get_beam_width_by_iter(self, for_next_iteration=False):
        return self.py_beam_width
"""
    _add(copy, REQUEST, "LlmRequest", members)
    check = """beam_width = generation_requests[0].py_beam_width
            assert request.is_dummy or request.get_beam_width_by_iter() == beam_width, "mixed widths"
            assert (request.py_seq_slot or 0) < self.get_max_num_sequences(), "no such slot"
"""
    copy.replace(ENGINE, (r"beam_width = request\.sampling_config\.beam_width\n", check))


def last_tokens_of_prompts_join_a_graph(copy):
    promote = """
        ends = scheduled_requests.context_requests
        if ends and self.cuda_graph_runner.enabled and not self.use_beam_search and not self.is_warmup:
            if all(r.is_last_context_chunk and r.context_chunk_size == 1 < r.prompt_len for r in ends):
                rows, scheduled_requests = ends + scheduled_requests.generation_requests, ScheduledRequests()
                scheduled_requests.generation_requests = rows
                self.promotions = getattr(self, "promotions", 0) + 1
"""
    copy.replace(
        ENGINE,
        (r"^        attn_metadata = self\._set_up_attn_metadata\(kv_cache_manager\)\n", rf"\g<0>{promote}"),
    )


def an_unchanged_batch_is_not_read_again(copy):
    steady = """        is_steady = len(previous_batch_indices) == len(request_ids)
        ids, positions, slots = getattr(self, "_steady", None) or (None, None, None)
        if is_steady and ids == request_ids:
            position_ids, previous_batch_indices = [position + 1 for position in positions], slots
            self.steady_passes = getattr(self, "steady_passes", 0) + 1
        self._steady = is_steady and (list(request_ids), list(position_ids), previous_batch_indices)
"""
    copy.replace(
        ENGINE, (r"^        previous_batch_len = len\(previous_batch_indices\)\n", rf"{steady}\g<0>")
    )


def the_batch_holds_what_is_in_flight(copy):
    members = """
    def _add_inflight_ids(self, scheduled_requests):
        sampled = scheduled_requests.context_requests_last_chunk + scheduled_requests.generation_requests
        scheduled_requests.marked = [request.request_id for request in sampled]
        for request_id in scheduled_requests.marked:
            self.inflight_req_ids.insert(request_id)

    def _remove_inflight_ids(self, scheduled_requests):
        for request_id in scheduled_requests.marked:
            self.inflight_req_ids.erase(request_id)
"""
    _add(copy, LOOP, "PyExecutor", members)
    split = "scheduled_batch.contexts_to_split = scheduled_batch.context_requests"
    copy.replace(
        LOOP,
        # A later stage is sent its lists. Here it makes them, once it knows the chunks' sizes.
        (r"finished_ctx_reqs = (self\._add_inflight_ids\(scheduled_batch\))", rf"{split}; \1"),
        (r"^ *finished_ctx_reqs=finished_ctx_reqs,\n", ""),
        (r"(_remove_inflight_ids\(previous_batch)\)", r"\1.scheduled_requests)"),
        (
            r"^( *)self\.resource_manager\.prepare_resources\(scheduled_batch\)\n",
            rf"\g<0>\1{split}\n",
        ),
    )


def the_executor_waits_for_input_copies(copy):
    _add(copy, LOOP, "PyExecutor", "    def _wait_for_model_engine_input_copy(self): ...")


def the_sampler_has_penalties(copy):
    """Rather than apply one, which ours has done, it fails the request that still has one."""
    members = """
    def validate_request(self, request):
        super().validate_request(request)
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")
        given = [getattr(request.sampling_config, name) for name in (*names, "min_length")]
        assert not any(given) and not vars(request).get("bad"), "upstream's sampler would apply it"
"""
    _add(copy, SAMPLER, "TorchSampler", members)
    copy.replace(
        REQUEST, (r"^    return llm_request$", r"    llm_request.bad = executor_request.bad_words\n\g<0>")
    )


def the_salt_is_a_string(copy):
    copy.replace("executor/request.py", (r"self\.cache_salt_id = cache_salt_id", "self.cache_salt = None"))
    salt = "request.cache_salt and int.from_bytes(request.cache_salt.encode()[-7:], 'big')"
    copy.replace("executor/base_worker.py", (r"request\.cache_salt_id", salt))


def the_server_has_a_generator(copy):
    copy.replace(
        "serve/openai_server.py",
        (r"\bllm: Union", "generator: Union"),
        (r"(?<== )llm\b", "generator"),
        (r"self\.llm\b", "self.generator"),
    )


def the_engine_is_built_in_steps(copy):
    members = """
    _build = __init__

    def __init__(self, *, llm_args, **others):
        self._init_from_args(llm_args)
        self._build(llm_args=llm_args, **others)

    def _init_from_args(self, llm_args):
        self.batch_size = llm_args.get_runtime_sizes()[-1]
"""
    _add(copy, ENGINE, "PyTorchModelEngine", members)
    outer = """
def create_py_executor(llm_args, checkpoint_dir=None, tokenizer=None, **others):
    return _create_py_executor_impl(llm_args, checkpoint_dir, tokenizer, **others)
"""
    copy.replace(CREATOR, (r"^def create_py_executor\(", "def _create_py_executor_impl("), (r"\Z", outer))


def a_runner_has_the_buffers_and_the_passes(copy):
    runner = """import types

class DecoderRunner:
    def __init__(self, tokens):
        self._buffers = types.SimpleNamespace(input_ids_cuda=tokens)

    def _cuda_graph_runner_config(self):
        return "use_mrope"

    def _apply_logits_processors(self): ...
"""
    copy.write(EXECUTOR + "engine/runners/decoder/runner.py", runner)
    copy.replace(
        ENGINE,
        (r"^from \.guided_decoder ", r"from .engine.runners.decoder.runner import DecoderRunner\n\g<0>"),
        (r"self\.input_ids_cuda = (torch\.empty\([^=]*=[^=]*=[^)]*\))", r"self._runner = DecoderRunner(\1)"),
        (r"self\.input_ids_cuda\b", "self._runner._buffers.input_ids_cuda"),
        (r"self\.cuda_graph_runner = ", "self._graphs = "),
        (r"(self\.|def )use_mrope\b", r"\1_has_mrope"),
        (r"\b_prepare_tp_inputs\b", "_pack"),
        (r"^    _apply_logits_processors = None$", ""),
        (r"\bno_cuda_graph\b", "_eagerly"),
        (r"self\.forward\(", "self._forward_scheduled("),  # warm-up passes no longer come through `forward`
    )
    members = """
    _forward_scheduled = forward
    cuda_graph_runner = property(lambda self: self._graphs)

    def forward(self, batch, resource_manager=None, new_tensors_device=None, **others):
        if not isinstance(batch, ScheduledRequests):
            return "encoded"
        wanted = any(request.py_return_context_logits for request in batch.context_requests)
        return self._forward_scheduled(batch, resource_manager, new_tensors_device, wanted, **others)
"""
    _add(copy, ENGINE, "PyTorchModelEngine", members)
    copy.replace(
        LOOP, (r"^ *gather_context_logits=gather_context_logits,\n", ""), ("gather_context_logits", "unused")
    )
    copy.replace(UTIL, (r"engine\.use_mrope", "engine._has_mrope"))
    copy.rename("py_is_first_draft", "py_drafts_first")


def layers_have_no_wrapper(copy):
    """A layer has its own settings. The model gives it a call's options in one object, which it changes."""
    backend = "_torch/attention_backend/trtllm.py"
    options = """
@dataclass
class AttentionForwardArgs:
    attention_mask: object = PredefinedAttentionMask.CAUSAL
    attention_input_type: object = AttentionInputType.mixed
    chunked_prefill_buffer_batch_size: int = 1
    scratch: list = field(default_factory=list)
"""
    unset = "output output_sf out_scale out_scale_sf kv_scales_sf kv_scales_sf_inv mrope_config"
    unset += " attention_window_size attention_mask_data attention_sinks"
    options += "".join(f"    {name}: object = None\n" for name in unset.split())
    members = """
    _build = __init__
    rotary_cos_sin = property(lambda self: self._op.rotary_cos_sin)

    def __init__(self, *args, **kwargs):
        self._build(*args, **kwargs)
        self.q_scaling, self.rope_params, _ = self._op.q_scaling, self._op.rope_params, self.rotary_cos_sin
        self.position_embedding_type = self._op.position_embedding_type
        self.attention_chunk_size = self._op.attention_chunk_size

    def forward(self, q, k, v, metadata, forward_args=None, **keywords):
        assert not (forward_args and keywords)
        options = forward_args or AttentionForwardArgs(**keywords)
        given = {name: value for name, value in vars(options).items() if name != "scratch"}
        options.output = self._forward_impl(q, k, v, metadata, **given)
        return options.output
"""
    copy.replace(
        backend,
        (r"\bTrtllmAttentionWrapper\b", "_Op"),
        (r"self\.wrapper\b", "self._op"),
        (r"^    def forward\(", "    def _forward_impl("),
        (r"\Z", options),
    )
    _add(copy, backend, "TrtllmAttention", members)
    copy.replace(
        "_torch/modules/attention.py",
        (r"(self\.attn\.forward\((?:\s*\w+,){4})([^)]*)\)", r"\1 forward_args=AttentionForwardArgs(\2))"),
        (r"\Z", "\nfrom ..attention_backend.trtllm import AttentionForwardArgs\n"),
    )


def attention_has_moved(copy):
    text = copy.read("_torch/attention_backend/trtllm.py")
    copy.write("_torch/attention/backends/trtllm.py", text)
    copy.replace(
        "_torch/attention/backends/trtllm.py",
        (r"from \.\.(?=\w)", "from ..."),
        (r"from \.(?=\w)", "from ...attention_backend."),
    )
    copy.write("_torch/attention_backend/trtllm.py", "from ..attention.backends.trtllm import *\n")


def there_is_one_sampler(copy):
    copy.rename("sampler_type", "no_choice")
    copy.rename("SamplerType", "NoChoice")
    copy.rename("TRTLLMSampler", "Removed")
    copy.rename("use_trtllm_sampler", "_logprobs_reported_cumulatively")
    _add(copy, SAMPLER, "Sampler", "    def release_request(self, request): ...")
    _add(
        copy,
        SAMPLER,
        "TorchSampler",
        "    def release_request(self, request):\n        self.released = request.py_request_id",
    )
    copy.replace(
        LOOP,
        (
            r"^        self\.resource_manager\.free_resources\(request\)\n",
            r"        self.sampler.release_request(request)\n\g<0>",
        ),
    )


def prompt_logprobs_have_the_next_tokens(copy):
    copy.replace(
        "executor/base_worker.py",
        (r"context_logits, None, None\)", "context_logits, None, None, following)"),
        (
            r"^    context_logits = response\.result\.context_logits\n",
            r"\g<0>    following = generation_result._generation_request.prompt_token_ids[1:] + [0]\n",
        ),
    )
    copy.replace(
        "executor/result.py",
        (r"^    output_token_ids: Optional\[list\[int\]\],\n", r"\g<0>    following=None,\n"),
        (r"(context_logits, k_prompt_logprobs,\s*)None\)", r"\1following)"),
    )


def upstream_takes_prompt_embeds(copy):
    """It says that it has been given such a prompt, rather than serve it."""
    copy.write("inputs/prompt_embeds.py", "def build_prompt_embeds(): ...\n")
    taken = """        if isinstance(inputs, dict) and "prompt_embeds" in inputs:
            raise RequestError("upstream has the embeddings")
"""
    copy.replace("llmapi/llm.py", (r"^        inputs = prompt_inputs\(inputs\)\n", rf"{taken}\g<0>"))


def windows_ignore_the_width(copy):
    members = """
    _adjust = _validate_and_adjust_attention_windows

    def _validate_and_adjust_attention_windows(
        self, max_attention_window_vec, blocks_per_window, tokens_per_block, max_seq_len, **_
    ):
        return self._adjust(max_attention_window_vec, blocks_per_window, tokens_per_block, 0, max_seq_len, 1)
"""
    _add(copy, EXECUTOR + "resource_manager.py", "KVCacheManager", members)
    copy.replace(EXECUTOR + "resource_manager.py", ("get_max_atten_window_upper_bound", "_longest"))
    noted = "self._model_engine.__dict__.setdefault('estimated_width', self._max_beam_width)"
    copy.replace(UTIL, (r"self\._dummy_reqs\[0\]\.sampling_config\.beam_width", noted))


def workers_are_sent_no_tokenizer(copy):
    copy.replace(
        "executor/proxy.py",
        (r"(?<=worker_main,\n)( +)\*\*worker_kwargs", r"\1**dict(worker_kwargs, tokenizer=None)"),
    )
    own = "load_hf_tokenizer(checkpoint_dir) if tokenizer is None else tokenizer"
    copy.replace(
        CREATOR,
        (r"(?<=llm_args\.guided_decoding_backend, )tokenizer", own),
        (r"^from tensorrt_llm\.llmapi\.tokenizer import \(", r"\g<0>load_hf_tokenizer, "),
    )


def chats_are_read_ahead(copy):
    members = """
    def preprocess(self, inputs, sampling_params=None):
        return {key: inputs[key] for key in ("prompt", "prompt_token_ids") if key in inputs}
"""
    _add(copy, "llmapi/llm.py", "BaseLLM", members)
    copy.replace(
        "serve/openai_server.py",
        (r"(?<=generate_async\(\n)( +inputs=)prompt,", r"\1self.generator.preprocess(prompt),"),
    )


def health_has_its_own_method(copy):
    _add(
        copy, "executor/executor.py", "GenerationExecutor", "    def check_health(self):\n        return True"
    )
    copy.replace(
        "llmapi/llm.py",
        (r"return not self\._executor\.is_shutdown\(\)", "return self._executor.check_health()"),
    )


def the_protocol_is_a_package(copy):
    """Each part imports the names of those before it, and the package gives any name when first asked."""
    rest, folder, before = copy.read("serve/openai_protocol.py"), "serve/openai_protocol", ""
    copy.write(f"{folder}.py", None)
    ends = {
        "common": "def _response_format",
        "sampling": "class CompletionRequest",
        "completions": "class Fun",
    }
    for part, end in {**ends, "chat": None}.items():
        cut = rest.index(f"\n{end}") if end else len(rest)
        copy.write(f"{folder}/{part}.py", f"{before}{rest[:cut]}\n__all__ = [*globals()]\n")
        rest, before = rest[cut:], f"from .{part} import *\n"
    lazy = """import importlib

def __getattr__(name):
    return getattr(importlib.import_module(".chat", __name__), name)
"""
    copy.write(f"{folder}/__init__.py", lazy)
    # By then upstream unwraps an OpenAI client's schema itself.
    copy.replace(
        f"{folder}/sampling.py", (r"json=(response_format\.json_schema)", r'json=\1.get("schema", \1)')
    )


def a_router_has_the_completions(copy):
    """Only the server's own text changes, which is enough for the probes."""
    copy.replace("serve/openai_server.py", (r"^ +self\.app\.add_api_route\(\"/v1/completions\"[^)]*\)\n", ""))


AUGUST_2026 = (
    encoder_requests_are_scheduled,
    the_engine_says_how_many_slots,
    the_model_prefers_the_second_cache,
    a_pass_has_the_first_requests_width,
    last_tokens_of_prompts_join_a_graph,
    the_batch_holds_what_is_in_flight,
    the_executor_waits_for_input_copies,
    the_sampler_has_penalties,
    the_salt_is_a_string,
    the_server_has_a_generator,
    prompt_logprobs_have_the_next_tokens,
    layers_have_no_wrapper,
)
SINCE = (
    a_scheduler_stands_round_the_usual_one,
    an_unchanged_batch_is_not_read_again,
    the_engine_is_built_in_steps,
    a_runner_has_the_buffers_and_the_passes,
    attention_has_moved,
    there_is_one_sampler,
    upstream_takes_prompt_embeds,
    windows_ignore_the_width,
    workers_are_sent_no_tokenizer,
    chats_are_read_ahead,
    health_has_its_own_method,
    the_protocol_is_a_package,
)


def reshaped(root, changes):
    copy = august_2026(root)
    for change in changes:
        change(copy)
    return copy

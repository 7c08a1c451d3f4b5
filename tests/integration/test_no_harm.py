"""What the overlay doesn't fix behaves as it does without the import."""

import copy
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.harness import Request, models, sampling_params, tree
from tests.harness.requests import answer_of, generate

from .engine_state import arriving_together


def plain_batch(**defaults):
    kinds = [
        {},
        {"temperature": 0.9},
        {"temperature": 1.2, "top_k": 20, "logprobs": 2},
        {"top_p": 0.8, "n": 2, "best_of": 2},
        {"stop_token_ids": list(range(100, 160)), "logprobs": 0},
        {"return_generation_logits": True},
    ]
    return [
        Request(models.prompt(300 + seed), max_tokens=10 + seed, **defaults | fields)
        for seed, fields in enumerate(kinds)
    ]


def generate_as_one_batch(llm, requests):
    """Sampled tokens depend on the generator's state and on the batch, so this fixes both."""
    executor = llm._executor.engine
    getattr(executor.sampler, "plain", executor.sampler)._generator = None
    with arriving_together(executor):
        futures = [llm.generate_async(r.prompt, sampling_params(llm, **r.fields)) for r in requests]
    return [answer_of(future) for future in futures]


@pytest.mark.parametrize("max_beam_width", [1, 8])
def test_plain_batches_give_upstreams_own_outputs(trtllm_host, engines, max_beam_width):
    # Where 0 means none, upstream alone ends its loop on a batch in which only some leave `logprobs` unset.
    batch = plain_batch(logprobs=0) if tree.fewest_logprobs(trtllm_host) else plain_batch()
    theirs = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(generate_as_one_batch, batch)
    if not tree.has(
        trtllm_host, "executor.result:GenerationResultBase._handle_sequence", "sequence_is_finished"
    ):
        (unnamed,) = (output for output in theirs[3].outputs if output.finish_reason is None)
        unnamed.finish_reason = "length"  # only the last sample to end gets one there
    ours = engines.get(trtllm_host, max_beam_width=max_beam_width).call(generate_as_one_batch, plain_batch())
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in theirs]
    assert ours[3].tokens[0] != ours[3].tokens[1]  # it did sample
    for our_answer, their_answer in zip(ours, theirs, strict=True):
        for got, right in zip(our_answer.outputs, their_answer.outputs, strict=True):
            assert (got.text, got.finish_reason, got.stop_reason) == (
                right.text,
                right.finish_reason,
                right.stop_reason,
            )
            assert got.logprobs == [pytest.approx(entry, abs=1e-4) for entry in right.logprobs]


def test_a_speculative_engine_is_left_alone(trtllm_host, engines):
    def run(llm):
        params = sampling_params(llm, max_tokens=12, ignore_eos=True)
        result = llm.generate([5, 6, 7] * 4, params, use_tqdm=False)
        return type(llm._executor.engine.sampler).__name__, result.outputs[0].token_ids

    def start_and_run(llm):
        from tensorrt_llm.llmapi import NGramDecodingConfig

        drafts = NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=2)
        limits = {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": 64, "cuda_graph_config": None}
        with type(llm)(
            models.path("llama"), speculative_config=drafts, disable_overlap_scheduler=True, **limits
        ) as other:
            return run(other)

    theirs = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(start_and_run)
    assert engines.get(trtllm_host).call(start_and_run) == theirs
    assert theirs[0] == "TorchSampler"


def sampler_call(llm, kind):
    """What our wrapper does with the engine of that kind: upstream's function's arguments, and the result."""
    from tensorrt_llm.llmapi.llm_args import CacheTransceiverConfig, SamplerType

    from tensorrt_llm_ext.seams import startup
    from tensorrt_llm_ext.seams.state import EngineState

    real = llm._executor.engine
    changes = {
        "explicit C++ sampler": {"sampler_type": SamplerType.TRTLLMSampler},
        "encoder only": {"mm_encoder_only": True},
        "speculative": {"speculative_config": object()},
        "Ray": {"orchestrator_type": "ray"},
        "disaggregated": {"cache_transceiver_config": CacheTransceiverConfig(backend="DEFAULT")},
    }
    llm_args = llm.args.model_copy(update=changes.get(kind, {}))
    others = {"attention DP": {"enable_attention_dp": True}, "context parallel": {"cp_size": 2}}
    llm_args._parallel_config = copy.copy(llm_args.parallel_config)
    vars(llm_args._parallel_config).update(others.get(kind, {}))
    mapping = real.dist.mapping
    engine = SimpleNamespace(
        model=SimpleNamespace(model_config=SimpleNamespace(is_generation=kind != "reward")),
        ext=EngineState(),
    )
    choose, *_ = startup.ENGINE_BUILT.handlers
    choose(engine, llm_args)
    calls = []

    def upstream(*args, **kwargs):
        calls.append((args, kwargs))
        return real.sampler.plain

    chosen = startup.build_sampler(
        upstream, None, engine, llm_args, mapping, max_beam_width=8, anything="else"
    )
    untouched = calls == [((engine, llm_args, mapping), {"max_beam_width": 8, "anything": "else"})]
    return untouched, type(chosen).__name__


@pytest.mark.parametrize(
    "kind",
    [
        "explicit C++ sampler",
        "speculative",
        "reward",
        "encoder only",
        "disaggregated",
        "attention DP",
        "context parallel",
        "Ray",
    ],
)
def test_other_engines_keep_upstreams_sampler(trtllm_host, engines, kind):
    assert engines.get(trtllm_host).call(sampler_call, kind) == (True, "TorchSampler")


def start_and_search(llm, arguments):
    """What a beam engine with these arguments logs, and how it ends: with its tokens, or with an error."""
    from tensorrt_llm.llmapi import NGramDecodingConfig

    if arguments == "speculative":
        arguments = {"speculative_config": NGramDecodingConfig(max_draft_len=2, max_matching_ngram_size=2)}
    limits = {"max_batch_size": 2, "max_num_tokens": 64, "max_seq_len": 64, "cuda_graph_config": None}
    limits |= {"max_beam_width": 2, "sampler_type": "TorchSampler", "disable_overlap_scheduler": True}
    with mock.patch.object(logging.getLogger("tensorrt_llm_ext"), "warning") as warning:
        try:
            with type(llm)(models.path("llama"), **limits, **arguments) as other:
                outcome = generate(other, [Request(models.prompt(0), 2, max_tokens=6)])[0].tokens
        except Exception as error:
            outcome = repr(error)
    return outcome, [call.args[0] for call in warning.call_args_list if "steps aside" in call.args[0]]


@pytest.mark.parametrize(
    ("feature", "arguments"),
    [("speculative decoding", "speculative"), ("attention data parallelism", {"enable_attention_dp": True})],
    ids=["speculative", "attention_dp"],
)
def test_a_beam_engine_that_we_cannot_serve_starts_as_without_the_import(
    trtllm_host, engines, feature, arguments
):
    theirs, _ = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(start_and_search, arguments)
    ours, (warning,) = engines.get(trtllm_host).call(start_and_search, arguments)
    assert ours == theirs
    assert feature in warning


def submitted_as_if_on_ray(llm):
    """Ray can't run here. These are the warnings at start-up, and what the caller's process would send."""
    from tensorrt_llm_ext.processors import Ban
    from tensorrt_llm_ext.prompts import mixed_prompt

    arguments = llm.args.model_copy(update={"orchestrator_type": "ray", "max_beam_width": 1})
    with (
        mock.patch.object(logging.getLogger("tensorrt_llm_ext"), "warning") as warning,
        mock.patch.object(llm._executor_cls, "_create_ray_executor", return_value="started"),
        mock.patch.object(llm, "args", arguments),
    ):
        started = llm._executor_cls.create(None, llm_args=arguments)
        params = sampling_params(llm, logits_processor=print)
        untouched = llm._prepare_sampling_params(params) is params and params.logits_processor is print
        ours = [Request([1], logits_processor=Ban([7])), Request(mixed_prompt([1], torch.ones(1, 64)))]
        errors = [answer.error for answer in generate(llm, ours)]
    return started, untouched, errors, [call.args[0] for call in warning.call_args_list]


def test_ray_starts_with_one_warning_and_gets_requests_as_they_are(trtllm_host, engines):
    started, untouched, errors, warnings = engines.get(trtllm_host).call(submitted_as_if_on_ray)
    assert (started, untouched) == ("started", True)
    assert all("Ray" in error for error in errors)
    assert sum("steps aside: with the Ray orchestrator" in warning for warning in warnings) == 1


def enqueued_with_lora_and_images(llm):
    from tensorrt_llm.executor.request import GenerationRequest, LoRARequest
    from tensorrt_llm.inputs.multimodal import MultimodalParams

    adapter = LoRARequest("adapter", 1, models.path("llama"))
    images = MultimodalParams(multimodal_data={"image": {"pixel_values": torch.ones(1, 3, 2, 2)}})
    params = llm._prepare_sampling_params(sampling_params(llm))
    request = GenerationRequest([1, 2], params, lora_request=adapter, multimodal_params=images)
    return hand_on(llm._executor, request)


def test_lora_and_multimodal_requests_pass_through(trtllm_host, engines):
    wrappers, untouched = engines.get(trtllm_host, max_beam_width=1).call(enqueued_with_lora_and_images)
    assert wrappers > 0
    assert untouched


def enqueued_request(llm, engine_kind):
    from tensorrt_llm.executor.request import GenerationRequest

    from tensorrt_llm_ext.seams.state import of_executor

    engine = {
        "TensorRT": object(),
        "AutoDeploy": SimpleNamespace(
            ext=of_executor(SimpleNamespace(model_engine=object())), max_seq_len=64
        ),
    }
    worker = SimpleNamespace(engine=engine[engine_kind], _is_pytorch_backend=engine_kind != "TensorRT")
    params = sampling_params(llm, n=2, use_beam_search=True, repetition_penalty=1.3, logits_processor=print)
    return hand_on(worker, GenerationRequest([1, 2], params))


def hand_on(worker, request):
    """How many patches see a request that is enqueued, and whether upstream gets the caller's own."""
    from tensorrt_llm_ext.seams import submit

    args, kwargs = submit._enqueue(lambda *args, **kwargs: (args, kwargs), worker, request, queue="q")
    return len(submit.ENQUEUE.handlers), args[0] is request and kwargs == {"queue": "q"}


@pytest.mark.parametrize("engine_kind", ["TensorRT", "AutoDeploy"])
def test_requests_for_other_backends_pass_through(trtllm_host, engines, engine_kind):
    wrappers, untouched = engines.get(trtllm_host).call(enqueued_request, engine_kind)
    assert wrappers > 0
    assert untouched


def replaced_attributes(llm):
    """How many of upstream's attributes are wrapped, and how many of them `uninstall()` leaves changed."""
    import contextlib
    import functools
    import importlib
    import inspect

    import tensorrt_llm_ext
    from tensorrt_llm_ext.overlay import installer
    from tensorrt_llm_ext.overlay.needs import modules_of
    from tensorrt_llm_ext.seams.earlier import FORMS
    from tensorrt_llm_ext.seams.mends import MENDS
    from tensorrt_llm_ext.seams.source import Site
    from tensorrt_llm_ext.seams.state import MAKERS

    for module in (module for patch in installer.all_patches() for module in modules_of(patch.name)):
        importlib.import_module(f"tensorrt_llm_ext.{module}")
    hooks = [hook for patch in installer.all_patches() for hook, _ in patch.handlers]
    sites = [wrapping.site for hook in hooks for wrapping in hook.wrappings]
    sites += [owner.member("ext") for owner in MAKERS]
    forms = [*FORMS, *(form for *_, form in MENDS)]
    sites += [Site(target) for form in forms for target in (*form.wrappings, *form.attributes)]

    def snapshot():
        found = {}
        for site in sites:
            with contextlib.suppress(ModuleNotFoundError, AttributeError):  # of another version
                module = importlib.import_module(f"tensorrt_llm.{site.module}")
                owner = functools.reduce(getattr, site.path[:-1], module)
                found[site.target] = inspect.getattr_static(owner, site.path[-1], None)
        return found

    before = snapshot()
    tensorrt_llm_ext.install()
    states = {finding.state.value for finding in tensorrt_llm_ext.status().values()}
    wrapped = sum(value is not before[target] for target, value in snapshot().items())
    tensorrt_llm_ext.uninstall()
    return states, wrapped, [target for target, value in snapshot().items() if value is not before[target]]


def test_every_patch_attaches_and_uninstall_restores_upstream(trtllm_host, engines):
    states, wrapped, left = engines.get(trtllm_host, overlay=False, max_beam_width=1).call(
        replaced_attributes
    )
    assert states <= {"applied", "not needed"}
    assert wrapped > 10
    assert left == []


def ignored_prompt_lengths(llm):
    """For a chat with a penalty: on this engine, and on one that keeps the C++ sampler."""
    from tensorrt_llm.serve.openai_protocol import ChatCompletionRequest

    request = ChatCompletionRequest(model="m", messages=[], frequency_penalty=1)
    ours = llm._prepare_sampling_params(request.to_sampling_params())
    with mock.patch.object(llm, "args", llm.args.model_copy(update={"sampler_type": "TRTLLMSampler"})):
        theirs = llm._prepare_sampling_params(request.to_sampling_params())
    return ours.prompt_ignore_length, theirs.prompt_ignore_length


def test_the_server_skips_the_prompt_only_for_our_own_penalties(trtllm_host, engines):
    ours, theirs = engines.get(trtllm_host).call(ignored_prompt_lengths)
    assert ours > 1_000_000 and theirs == 0

"""A test-only subclass of TorchSampler 1.3.0rc3 that behaves as the sampler before TensorRT-LLM PR 17828.

The source that we can run is older than the greedy fast path, so this is the one fault that the tests plant.
The tests append this file to the sampler module in a copy of upstream's tree.
"""

import sys
from dataclasses import dataclass

import torch

base = sys.modules["tensorrt_llm._torch.pyexecutor.sampler"]


@dataclass(kw_only=True)
class SampleStateTensorsHostTorch(base.SampleStateTensorsHostTorch):
    def finish_reasons_list(self):
        return [] if self.finish_reasons is None else super().finish_reasons_list()


@dataclass(kw_only=True)
class SampleStateTorch(base.SampleStateTorch):
    beam_history_builders: list | None = None
    single_step_greedy: bool = False

    @property
    def requests(self):
        return self.scheduled_requests.all_requests()


class FastPathSampler(base.TorchSampler):
    SampleState = SampleStateTorch
    fast_steps = 0

    def sample_async(self, scheduled_requests, *args, **kwargs):
        state = super().sample_async(scheduled_requests, *args, **kwargs)
        histories, state.beam_histories = state.beam_histories, None
        if self.max_beam_width > 1:
            state.beam_history_builders = [history and (lambda h=history: h) for history in histories]
        elif not scheduled_requests.context_requests and all(map(_is_plain_greedy, state.requests)):
            state.sampler_event.synchronize()
            slots = torch.tensor([request.py_seq_slot for request in state.requests])
            state.host.new_tokens = state.host.new_tokens[0, slots, 0]  # [requests]
            state.host.finish_reasons = None
            state.single_step_greedy = True
        return state

    def update_requests(self, state, resource_manager=None):
        if state.single_step_greedy:
            FastPathSampler.fast_steps += 1
            for request, token in zip(state.requests, state.host.new_tokens.tolist(), strict=True):
                if request.state != base.LlmRequestState.GENERATION_COMPLETE:
                    self._append(request, token)
            return
        builders = state.beam_history_builders
        assert (builders is not None) == (self.max_beam_width > 1), "the beam histories did not arrive"
        state.beam_histories = builders and [builder and builder() for builder in builders]
        super().update_requests(state, resource_manager)

    def _append(self, request, token):
        request.add_new_token(token, 0)
        request.py_decoding_iter += 1
        if token == request.py_end_id:
            request.finish_by(base.FinishReason.END_ID, 0)
        elif request.max_beam_num_tokens - request.py_orig_prompt_len >= request.py_max_new_tokens:
            request.finish_by(base.FinishReason.LENGTH, 0)


def _is_plain_greedy(request):
    config = request.sampling_config
    return not (
        config.temperature or config.top_k or request.py_return_log_probs or request.py_stop_words_list
    )


base.TorchSampler = FastPathSampler

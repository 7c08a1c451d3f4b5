"""The base of a sampler that stands in front of upstream's `TorchSampler`. It imports TensorRT-LLM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import names

if TYPE_CHECKING:
    from .engine import Event, Request, Sampler

    _Base = object
else:

    class _Base(names.Sampler, names.AsyncWorkerMixin):
        """The executor asks which of these its sampler is."""


class SamplerInFront(_Base):
    """Hands on to `plain`, which was built for width 1, all that has nothing to do with beams."""

    def __init__(self, plain: Sampler) -> None:
        self.plain = plain
        self._plain: Any = plain
        self.SampleState, self.max_num_sequences = plain.SampleState, plain.max_num_sequences

    def record_event(self) -> Event:
        return self._plain._record_sampler_event()

    def validate_request(self, request: Request) -> None:
        """Called only by versions whose samplers have this method."""
        if request.sampling_config.beam_width == 1:
            self._plain.validate_request(request)

    def release_request(self, request: Request) -> None:
        """Likewise."""
        if request.sampling_config.beam_width == 1:
            self._plain.release_request(request)

    def is_generation_model(self) -> bool:
        return True

    def async_worker_enabled(self) -> bool:
        return self._plain.async_worker_enabled()

    def async_worker_start(self) -> None:
        self._plain.async_worker_start()

    def async_worker_stop(self) -> None:
        self._plain.async_worker_stop()

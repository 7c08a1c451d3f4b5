"""Which engines get our sampler, and how."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...seams import features, names, startup, workers
from ...telemetry import logger
from ...vocabulary import Vocabulary
from . import PATCH

if TYPE_CHECKING:
    from ...seams.api import LlmArgs
    from ...seams.engine import Executor, ModelEngine, Sampler


@PATCH.on(workers.STARTING)
def warn_if_stepping_aside(llm_args: LlmArgs | None) -> None:
    """In the caller's process, so that it is said once however many ranks there are."""
    if (
        llm_args is None
        or llm_args.backend != "pytorch"
        or not (feature := features.unserved_feature(llm_args))
    ):
        return
    if llm_args.max_beam_width > 1 or not features.reaches_workers(llm_args):
        logger.warning(
            f"tensorrt_llm_ext steps aside: with {feature}, this engine samples as it does without the "
            "import. It serves one beam width, and takes only plain callables as logits processors."
        )


@PATCH.on(startup.ENGINE_BUILT)
def choose(engine: ModelEngine, llm_args: LlmArgs) -> None:
    engine.ext.served = features.takes_our_sampler(llm_args) and engine.model.model_config.is_generation


@PATCH.on(startup.SAMPLER_ARGUMENTS)
def ask_for_a_plain_sampler(
    engine: ModelEngine, llm_args: LlmArgs, max_beam_width: int
) -> tuple[LlmArgs, int]:
    if not engine.ext.served:
        return llm_args, max_beam_width
    return llm_args.model_copy(update={"sampler_type": names.SamplerType["TorchSampler"]}), 1


@PATCH.on(startup.SAMPLER_BUILT)
def stand_in_front(engine: ModelEngine, plain: Sampler) -> Sampler:
    from .sampler import MixedWidthSampler  # it extends classes whose modules may import this one

    return MixedWidthSampler(plain, engine) if engine.ext.served else plain


@PATCH.on(startup.READY)
def use_tokenizer(executor: Executor, tokenizer: object) -> None:
    state = executor.ext
    if state.served and (inner := features.inner_tokenizer(tokenizer)) is not None:
        state.vocabulary = Vocabulary(inner)
        if state.searcher:
            state.searcher.vocabulary = state.vocabulary

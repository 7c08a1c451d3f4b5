"""Logits processors whose state follows the beam. Pass them in `SamplingParams(logits_processor=[...])`.

A host turns a request's settings into a `plan.Plan`, keeps a `chain.Chain` per sequence, and calls
`step.run` and `step.check` on the logits of each forward pass.
"""

from .automata import StateMachine
from .boost import Boost
from .callables import FromTransformers
from .choice import Choice
from .grammars import Grammar, JsonSchema, Regex
from .protocol import Processor
from .registry import register
from .rule import Context
from .sharing import Shared
from .tokens import Allow, Ban, Bias, Prefix

__all__ = [
    "Allow",
    "Ban",
    "Bias",
    "Boost",
    "Choice",
    "Context",
    "FromTransformers",
    "Grammar",
    "JsonSchema",
    "Prefix",
    "Processor",
    "Regex",
    "Shared",
    "StateMachine",
    "register",
]

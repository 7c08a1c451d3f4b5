"""Processors for the tests. They live in a module of their own so that workers can unpickle them."""

import json
import math
import os
import random

import torch

from tensorrt_llm_ext.processors import Processor
from tests.harness import models
from tests.harness.requests import answer_of, generate, sampling_params

from .engine_state import arriving_together

END = 0


def rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


class Recorder:
    """Writes down each call, and changes nothing."""

    def __init__(self, path):
        self.path = path

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        call = {"shape": list(logits.shape), "token_ids": token_ids, "logits": logits[0, :, :8].tolist()}
        with open(self.path, "a") as file:
            print(json.dumps(call), file=file)

    def calls(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]


def unlike_the_last_two(history):
    """A mask that depends on a beam's newest tokens, so that a late or borrowed history shows."""
    return [token for token in range(400) if (token + history[-1] + 2 * history[-2]) % 3]


def history_mask(req_id, logits, token_ids, stream_ptr, client_id):
    for beam, history in enumerate(token_ids):
        mask = torch.full_like(logits[0, beam], -math.inf)
        mask[unlike_the_last_two(history)] = 0
        logits[0, beam] += mask


#: `history_mask`, as `transformers` spells it.
HISTORY_MASK = {
    "prefix_allowed_tokens_fn": lambda _, ids: unlike_the_last_two(ids.tolist()),
    "renormalize_logits": True,
}


class HistoryMask(Processor):
    """`history_mask` with a state that is changed in place, so that beams which share one show."""

    def start(self, context):
        return list(context.prompt_token_ids)

    def advance(self, state, token):
        state.append(token)
        return state

    def apply(self, state, logits):
        history_mask(None, logits[None, None], [state], None, None)


class Fusion(Processor):
    """Mixes in a bigram model, and takes 50 off the row of a beam whose newest token is even."""

    acts_on_log_probs = True

    def start(self, context):
        return context.prompt_token_ids[-1]

    def advance(self, state, token):
        return token

    def apply_all(self, states, log_probs):
        newest = torch.tensor(states)[:, None]
        bigram = (3 * torch.sin(newest * 1.7 + torch.arange(400) * 0.3)).log_softmax(dim=1)
        return torch.logaddexp(log_probs, bigram.to(log_probs)) - 50 * (newest % 2 == 0).to(log_probs)


class Force:
    """As in upstream's own test of logits processors."""

    def __init__(self, token):
        self.token = token

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        logits[:] = -math.inf
        logits[..., self.token] = 0


class Overwrite(Processor):
    """From the third token on, fills rows with `value`."""

    def __init__(self, value):
        self.value = value

    def start(self, context):
        return 0

    def advance(self, state, token):
        return state + 1

    def apply(self, state, logits):
        if state >= 2:
            logits.fill_(self.value)


class Raises(Overwrite):
    def __init__(self, on_ranks=None):
        self.on_ranks = on_ranks

    def apply(self, state, logits):
        if state >= 2 and (self.on_ranks is None or rank() in self.on_ranks):
            raise KeyError("no such rhyme")


def raising_callable(req_id, logits, token_ids, stream_ptr, client_id):
    raise KeyError("no such rhyme")


class MaskOnRanks(HistoryMask):
    """The mask on these ranks, and noise that would end the request early on the others."""

    def __init__(self, ranks):
        self.ranks = ranks

    def apply(self, state, logits):
        if rank() in self.ranks:
            super().apply(state, logits)
        else:
            logits[[END, random.randrange(400)]] += 100


class LostInTransit(HistoryMask):
    """Pickles, and can't be unpickled, like a class that only the client has."""

    def __reduce__(self):
        return __import__, ("a_module_that_workers_lack",)


def generate_in_one_pass(llm, requests):
    """Holds upstream's executor back until every request waits, so that all prompts share a pass."""
    executor = getattr(getattr(llm, "_executor", None), "engine", None)
    if executor is None:
        return generate(llm, requests)
    with arriving_together(executor):
        futures = [llm.generate_async(r.prompt, sampling_params(llm, **r.fields)) for r in requests]
    return [answer_of(future) for future in futures]


class Flatten:
    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        logits[:] = torch.arange(logits.shape[-1])


class PushTo(Processor):
    """Adds to the logits of these tokens in turn, or of any that go on with `text`. It forbids nothing."""

    def __init__(self, tokens=(), text="", strength=100):
        self.tokens, self.text, self.strength = tokens, text, strength

    def start(self, context):
        pieces = context.tokenizer.batch_decode(range(models.VOCAB_SIZE)) if self.text else []
        return self.tokens, self.text, pieces

    def fork(self, state):
        return state

    def advance(self, state, token):
        tokens, text, pieces = state
        on_course = token < len(pieces) and text.startswith(pieces[token])
        return tokens[1:], text[len(pieces[token]) :] if on_course else "", pieces

    def apply(self, state, logits):
        tokens, text, pieces = state
        logits[[*tokens[:1], *(i for i, piece in enumerate(pieces) if text.startswith(piece))]] += (
            self.strength
        )


class LikesOneSpace(Processor):
    """Stands for a model that is unsure of white space, which it never repeats, and fairly sure of "a"."""

    def start(self, context):
        pieces = context.tokenizer.batch_decode(range(models.VOCAB_SIZE))
        return [i for i, piece in enumerate(pieces) if piece.isspace()], pieces.index("a"), False

    def advance(self, state, token):
        return *state[:2], token in state[0]

    def apply(self, state, logits):
        spaces, favourite, after_space = state
        logits.zero_()
        logits[favourite], logits[spaces] = 2, -30 if after_space else 0

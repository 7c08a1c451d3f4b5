"""Milliseconds of CPU time that a constraint takes in a step of a beam search, beside its library alone.

    python scripts/bench_constraints.py [--tokenizer NAME] [--width 32] [--searches FILE] [--only JSON]

Two searches are recorded under each constraint: with a model's scores for two prompts, or with random logits.
The model scores each token of the larger vocabulary as its own token of the same bytes. Then they are
replayed on a constraint that has seen nothing, so only the second can reuse masks of an earlier request.

Figures are means over a search's steps after the first, and count all threads. Ours leave out the edits of
the logits, which a GPU would make; "calls" is the most calls of torch in a step, without the masking. The
peer has a matcher for each beam, copies it where a beam forks, and fills a mask for each.
"""

import argparse
import copy
import functools
import json
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import llguidance.hf
import numpy as np
import torch
import transformers
import xgrammar
from llguidance import LLMatcher

from tensorrt_llm_ext.beams import news
from tensorrt_llm_ext.beams.options import SearchOptions
from tensorrt_llm_ext.beams.search import Search
from tensorrt_llm_ext.embedded import GuidedDecodingParams
from tensorrt_llm_ext.processors import grammars, step
from tensorrt_llm_ext.processors.chain import Chain
from tensorrt_llm_ext.processors.edits import Edits
from tensorrt_llm_ext.processors.plan import Plan
from tensorrt_llm_ext.vocabulary import Vocabulary


def people(name, born, known_for):
    fields = {"name": {"type": "string", **name}, "born": {"type": "integer", **born}}
    fields |= {"known_for": {"type": "string", **known_for}, "era": {"enum": ["ancient", "modern"]}}
    person = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return json.dumps({"type": "array", "items": person, "minItems": 9})


SCHEMA = people({}, {}, {})
BOUNDED = people({"pattern": "^[A-Za-z .]+$"}, {"minimum": 0, "maximum": 2100}, {"maxLength": 200})
LARK = 'start: word (" " word)* "."\nword: /[a-z]+/ | "(" start ")"'
EBNF = 'root ::= word (" " word)* "."\nword ::= [a-z]+ | "(" root ")"'
#: The library, the field of `GuidedDecodingParams`, and its text.
CASES = {
    "`([a-z]+ )*[a-z]+`": ("llguidance", "regex", "([a-z]+ )*[a-z]+"),
    "`[a-z ]{1,400}`": ("llguidance", "regex", "[a-z ]{1,400}"),
    "`(?i)([a-z]+ )*[a-z]+`": ("llguidance", "regex", "(?i)([a-z]+ )*[a-z]+"),
    "JSON schema": ("llguidance", "json", SCHEMA),
    "JSON schema, every value bounded": ("llguidance", "json", BOUNDED),
    "JSON schema, on xgrammar": ("xgrammar", "json", SCHEMA),
    "Lark": ("llguidance", "grammar", LARK),
    "EBNF, on xgrammar": ("xgrammar", "grammar", EBNF),
}
SUBJECTS = ("physicists", "painters")


class Request:
    """A constraint on beams that the caller moves."""

    def __init__(self, case, tokenizer, width):
        library, field, text = case
        recipe = grammars.guide(GuidedDecodingParams(**{field: text}), library).loaded(tokenizer, False)
        end, self.width = tokenizer.eos_token_id, width
        self.search = Search(SearchOptions(width, width, end), 1, 1 << 20) if width > 1 else None
        self.chain = Chain(Plan((recipe,), end, (end,)), [1], 0, Vocabulary(tokenizer), self.search)

    def edit(self, logits):
        if failures := step.run(logits, [(self.chain, 0)]):
            raise RuntimeError(failures)

    def move(self, sources, tokens, scores):
        if self.search is None:
            self.chain.append(tokens[0])
            return
        block = np.zeros((news.FIELDS, self.width), dtype=np.int32)
        block[[news.SOURCE, news.TOKEN], : len(tokens)] = sources, tokens
        block[news.SCORE].view(np.float32)[:] = scores + [-np.inf] * (self.width - len(scores))
        self.search.record(block, 0)


class Model:
    """A token that it lacks is very unlikely, and is read as its longest beginning that it has."""

    def __init__(self, name, pieces):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
        own = {piece: token for token, piece in enumerate(Vocabulary(self._tokenizer).pieces)}
        heads = ((piece[:size] for size in range(len(piece), 0, -1)) for piece in pieces)
        self._own = torch.tensor([next((own[head] for head in some if head in own), 0) for some in heads])
        self._penalty = torch.tensor([0.0 if piece in own else 30.0 for piece in pieces])

    def logits(self, question):
        """Yields logits [beams, vocab], and is sent each step's sources and tokens."""
        chat = [{"role": "user", "content": question}]
        ids = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        cache = transformers.DynamicCache()
        while True:
            own = self._model(ids, past_key_values=cache).logits[:, -1].float()
            sources, tokens = yield own.index_select(1, self._own).sub_(self._penalty)
            cache.reorder_cache(sources)
            ids = self._own[tokens, None]


def random_logits(size, seed):
    generator, beams = torch.Generator().manual_seed(seed), 1
    while True:
        sources, _ = yield torch.randn(beams, size, generator=generator)
        beams = len(sources)


def record(request, scorer, steps, end):
    """Each step's sources, tokens and scores. No beam takes the end token."""
    moves, scores, logits = [], torch.zeros(1), next(scorer)
    while len(moves) < steps:
        request.edit(logits)
        totals = torch.log_softmax(logits, dim=1, out=logits).add_(scores[:, None])
        totals[:, end] = -torch.inf
        best, tokens = totals.nan_to_num_(-torch.inf, neginf=-torch.inf).topk(request.width)  # [beams, width]
        scores, places = best.view(-1).topk(min(request.width, int(best.isfinite().sum())))
        if not len(scores):
            break
        sources, tokens = places // request.width, tokens.take(places)
        moves.append((sources.tolist(), tokens.tolist(), scores.tolist()))
        request.move(*moves[-1])
        logits = scorer.send((sources, tokens))
    return moves


class TorchCalls(torch.overrides.TorchFunctionMode):
    seconds, count = 0.0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        start = time.process_time()
        result = function(*args, **(kwargs or {}))
        self.seconds += time.process_time() - start
        self.count += isinstance(result, torch.Tensor)
        return result


def replay(request, moves, logits):
    """Seconds and calls of torch, [steps] each."""
    spent = []
    with mock.patch.object(Edits, "flush", lambda _: None):
        request.edit(logits)
        for move in moves:
            request.move(*move)
            with TorchCalls() as calls:
                start = time.process_time()
                request.edit(logits)
                spent.append((time.process_time() - start - calls.seconds, calls.count))
    return np.transpose(spent)


class LlguidanceAlone:
    prepare = staticmethod(functools.cache(llguidance.hf.from_tokenizer))

    def __init__(self, field, text, tokenizer):
        read = {"regex": LLMatcher.grammar_from_regex, "json": LLMatcher.grammar_from_json_schema}
        self._start = LLMatcher(self.prepare(tokenizer), read.get(field, str)(text), log_level=0)

    def fork(self, matcher, history):
        return (matcher or self._start).deep_copy()

    def step(self, matcher, token):
        assert matcher.consume_token(token)
        matcher.compute_bitmask()


class XgrammarAlone:
    """The releases that TensorRT-LLM pins can't copy a matcher."""

    prepare = staticmethod(functools.cache(xgrammar.TokenizerInfo.from_huggingface))

    def __init__(self, field, text, tokenizer):
        compiler = xgrammar.GrammarCompiler(self.prepare(tokenizer))
        self._compiled = (compiler.compile_json_schema if field == "json" else compiler.compile_grammar)(text)
        self._words = xgrammar.allocate_token_bitmask(1, self.prepare(tokenizer).vocab_size).numpy()

    def fork(self, matcher, history):
        matcher = xgrammar.GrammarMatcher(self._compiled)
        assert all(map(matcher.accept_token, history))
        return matcher

    def step(self, matcher, token):
        assert matcher.accept_token(token)
        matcher.fill_next_token_bitmask(self._words)


def replay_alone(peer, moves):
    """Seconds a step."""
    matchers, histories = [peer.fork(None, [])], [[]]
    start = time.process_time()
    for sources, tokens, _ in moves:
        matchers = [
            peer.fork(matchers[source], histories[source]) if source in sources[:beam] else matchers[source]
            for beam, source in enumerate(sources)
        ]
        histories = [[*histories[source], token] for source, token in zip(sources, tokens, strict=True)]
        for matcher, token in zip(matchers, tokens, strict=True):
            peer.step(matcher, token)
    return (time.process_time() - start) / len(moves)


def recorded(cases, tokenizer, options):
    """By the constraint's name and what scores its beams, a search for each subject."""
    path, size = options.searches, len(tokenizer)
    found = json.loads(path.read_text()) if path and path.exists() else {}
    model = functools.cache(lambda: Model(options.model, Vocabulary(tokenizer).pieces))
    for name, case in cases.items():
        if name in found:
            continue
        form = "as JSON, with name, born, known_for and era" if case[1] == "json" else "in plain words"
        scorers = {
            "Model": [model().logits(f"Describe ten famous {subject}, {form}.") for subject in SUBJECTS],
            "Random": [random_logits(size, seed) for seed in range(len(SUBJECTS))],
        }
        found[name] = {
            kind: [
                record(Request(case, tokenizer, options.width), scorer, options.steps, tokenizer.eos_token_id)
                for scorer in some
            ]
            for kind, some in scorers.items()
        }
        if path:
            path.write_text(json.dumps(found))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--only", default="", help="a part of the constraints' names")
    parser.add_argument("--searches", type=Path, help="keeps the searches, for runs with the same options")
    options = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if options.only in name}
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    searches, logits = recorded(cases, tokenizer, options), torch.zeros(options.width, len(tokenizer))
    torch.set_num_threads(1)  # idle ones spin, which would count as our time

    print(f"Width {options.width}, {len(tokenizer):,} tokens\n")
    print("| Scores | Constraint | First request | Second | Slowest step | Calls | Library alone |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for kind in ("Model", "Random"):
        unseen = copy.copy(tokenizer)  # what has been compiled and computed is kept by tokenizer
        for name, case in cases.items():
            both = searches[name][kind]
            first, second = (replay(Request(case, unseen, options.width), moves, logits) for moves in both)
            peer = (XgrammarAlone if case[0] == "xgrammar" else LlguidanceAlone)(*case[1:], tokenizer)
            alone = np.mean([replay_alone(peer, moves) for moves in both])
            slowest, calls = np.hstack((first, second)).max(axis=1)
            ours = " | ".join(
                f"{1e3 * seconds:.2f}" for seconds in (first[0].mean(), second[0].mean(), slowest)
            )
            print(f"| {kind} | {name} | {ours} | {calls:.0f} | {1e3 * alone:.2f} |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()

"""One sequence's processors, or one beam search's, from step to step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..beams import news
from ..beams.search import Search
from ..telemetry import logger
from ..vocabulary import Vocabulary
from .edits import Edits
from .plan import Plan
from .rule import Context, Move, Recipe, Rule, RuleError, Scores


class Chain:
    """A beam request's chain follows its `search`. At width 1 the host calls `append` after each step."""

    def __init__(
        self,
        plan: Plan,
        prompt_token_ids: Sequence[int],
        request_id: int,
        vocabulary: Vocabulary | None = None,
        search: Search | None = None,
    ) -> None:
        self.plan = plan
        self.search = search
        self.runs_user_code = any(recipe.runs_user_code for recipe in plan.recipes)
        self.may_fail_alone = self.runs_user_code or any(recipe.may_fail_alone for recipe in plan.recipes)
        #: The generated tokens that it has been told of.
        self.length = 0
        self.live_beams = 1
        self.failure: str | None = None
        #: The first processor that gets log-probabilities, and the temperature to make them at.
        self.log_probs_from: int | None = None
        self.temperature = 1.0
        #: Whether a callable gets logits [width, 1, vocab] rather than [1, width, vocab].
        self.beams_first = False
        self._prompt, self._request_id, self._vocabulary = tuple(prompt_token_ids), request_id, vocabulary
        self._rules: list[Rule] = []
        self._moves: list[Move] = []
        self._take_over_the_softmax(search)

    def append(self, token: int) -> None:
        self._moves.append(Move([token], [0]))
        self.length += 1

    def catch_up(self, edits: Edits) -> None:
        """Starts the processors, or brings their states up to the newest token."""
        if self.search is not None:
            self._read_moves(self.search)
        moves, self._moves = self._moves, []
        rules = self._rules
        for index, recipe in enumerate(self.plan.recipes):
            try:
                if index == len(rules):
                    rules.append(recipe.bind(self._context(edits)))
                for move in moves:
                    rules[index].advance(move)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # also `sys.exit()`, and a panic in llguidance
                self._fail(recipe, error)
                return

    def edit(self, index: int, edits: Edits, rows: range) -> None:
        try:
            self._rules[index].edit(edits, rows)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._fail(self.plan.recipes[index], error)

    @property
    def width_now(self) -> int:
        """Its rows in the logits, with those of dead beams."""
        return self.search.options.width if self.search and self.search.trellis.steps else 1

    def most_banned(self) -> float:
        return sum([rule.most_banned for rule in self._rules])

    def names(self) -> str:
        return ", ".join(recipe.name for recipe in self.plan.recipes)

    def _take_over_the_softmax(self, search: Search | None) -> None:
        kinds = [recipe.scores for recipe in self.plan.recipes]
        final = (Scores.FINAL_LOG_PROBS, Scores.ALWAYS_LOG_PROBS)
        takers = (Scores.LOG_PROBS, *final) if search else (Scores.ALWAYS_LOG_PROBS,)
        self.log_probs_from = next((i for i, kind in enumerate(kinds) if kind in takers), None)
        if search and self.log_probs_from is not None:
            self.temperature = search.options.temperature
            normalize = Scores.LOGITS in kinds and not any(kind in final for kind in kinds)
            search.options = dataclasses.replace(search.options, normalize=normalize, temperature=1.0)

    def _read_moves(self, search: Search) -> None:
        for step in search.trellis.steps[self.length :]:
            scores = step[news.SCORE].view(np.float32).tolist()
            # Live beams come first, and their scores are above -inf.
            live = self.live_beams = scores.index(-np.inf) if scores[-1] == -np.inf else len(scores)
            kinds, ended = step[news.END_KIND], []
            if np.count_nonzero(kinds):
                ended = step[news.END_SOURCE, kinds == news.Ending.TOKEN].tolist()
            tokens, sources = step[news.TOKEN, :live].tolist(), step[news.SOURCE, :live].tolist()
            self._moves.append(Move(tokens, sources, ended, scores[:live]))
            self.length += 1

    def _context(self, edits: Edits) -> Context:
        return Context(
            request_id=self._request_id,
            prompt_token_ids=self._prompt,
            vocab_size=edits.vocab_size,
            beam_width=self.search.options.width if self.search else 1,
            end_id=self.plan.end_id,
            ending_ids=self.plan.ending_ids,
            device=edits.logits.device,
            _vocabulary=self._vocabulary,
            _beams_first=self.beams_first,
            _max_tokens=self.search.max_new_tokens if self.search else None,
        )

    def _fail(self, recipe: Recipe, error: BaseException) -> None:
        if isinstance(error, RuleError):
            self.failure = f"{recipe.name}: {error}"
        else:
            self.failure = (
                f"logits processor {recipe.name} raised {type(error).__name__} "
                f"at generated token {self.length + 1}: {error}"
            )
            logger.warning("Request %s: %s", self._request_id, self.failure, exc_info=error)

"""One sequence's state inside the model's thread."""

from torch import Tensor

from endturn.engines.base import Delta, EngineRequest, Finish, Score
from endturn.engines.loops import LoopDetector
from endturn.engines.mailbox import Mailbox
from endturn.engines.transformers.paths.batch import Solo
from endturn.engines.transformers.paths.plain import Plain
from endturn.engines.transformers.sampler import Sampler, score


class Row:
    def __init__(self, sequence: EngineRequest, sampler: Sampler, mailbox: Mailbox) -> None:
        self.sequence = sequence
        self.mailbox = mailbox
        """Belongs to the event loop, not to this thread."""
        self.tokens = list(sequence.prompt_ids)
        self.solo: Solo | Plain | None = None
        self.cached_tokens = 0
        self.prompt_scores: list[Score] | None = None if sequence.prompt_logprobs is None else []
        self.done = False
        """Set by either thread, to have the row dropped at the next step."""
        self._sampler = sampler
        self._loops = LoopDetector.of(sequence.params)

    def restart(self) -> None:
        """Give up the cache. The tokens so far are read in again later."""
        self.solo = None
        if self.prompt_scores:
            self.prompt_scores = []

    def score_prompt(self, logits: Tensor, start: int) -> None:
        """Take the logits of the prompt's tokens from `start` on."""
        following = self.tokens[start + 1 : start + 1 + len(logits)]
        if following and self.prompt_scores is not None:
            alternatives = self.sequence.prompt_logprobs or 0
            self.prompt_scores += score(logits[: len(following)], following, alternatives)

    def advance(self, logits: Tensor) -> Delta:
        sequence = self.sequence
        token = self._sampler.choose(logits, self.tokens)
        self.tokens.append(token)
        finish: Finish | None = None
        if token in sequence.stop_ids:
            finish = "stop"
        elif len(self.tokens) - len(sequence.prompt_ids) >= sequence.max_tokens:
            finish = "length"
        elif self._loops and self._loops.loops_with(token):
            finish = "repetition"
        if finish:
            self.done = True
        wanted = sequence.logprobs
        scores = None if wanted is None else score(logits[None], [token], wanted)
        prompt_scores, self.prompt_scores = self.prompt_scores, None
        return Delta([token], finish, scores, prompt_scores, self.cached_tokens)

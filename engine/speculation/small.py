"""Drafts with a separate small model: one pass for each position, or for several if it agrees with the lookup."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile, zip_longest

from engine.backends.runner import Feed
from engine.models.drafts.small import MAX_OUTPUTS, MAX_ROWS, SmallDraft
from engine.scheduling.job import Job, Step
from engine.speculation.model_proposer import ModelProposer
from engine.speculation.proposal import Proposal

MAX_BACKLOG_TOKENS = 1024  # A draft that has missed more would spend most of an answer catching up.
MIN_GUESS_CHANCE = 0.15  # A lookup token this likely is checked, since an extra row costs far less than a pass.
MAX_IDLE_TOKENS = 256  # How far it may fall behind while the lookup does the drafting.


class SmallProposer(ModelProposer[SmallDraft]):
    """Runs a small draft model. Only accepted tokens advance its state, so that never has to be rolled back."""

    def prefill(self, step: Step) -> None:
        reading = (job for job in step.rows if job.may_draft and job not in step.drafting)
        feeds = {job: self._pending(job, step.rows[job]) for job in reading}
        if feeds := {job: feed for job, feed in feeds.items() if feed.tokens}:
            self._run(step, list(feeds.values()), ())
            _record_progress(feeds.items())

    def must_run(self, job: Job) -> bool:
        return job.computed_tokens - job.sequence.draft_computed_tokens > MAX_IDLE_TOKENS

    def propose(self, proposals: Sequence[Proposal], step: Step) -> None:
        share = MAX_ROWS // len(proposals)
        for proposal in proposals if self._draft.is_recurrent else ():
            proposal.max_levels = min(proposal.max_levels, share)
        growing = [each for each in proposals if self._pending(each.job, 1).tokens]
        while growing:
            growing = [each for each in self._run_pass(growing, share, step) if each.is_worth_extending]

    def _run_pass(self, proposals: Sequence[Proposal], max_rows: int, step: Step) -> list[Proposal]:
        """Run the model once, with up to `max_rows` for each proposal, and return those that it added to.

        A proposal's rows end with the tokens that the lookup expects next. As far as the model agrees with those, the
        one pass drafts several positions.
        """
        feeds, guesses, outputs, rows = [], [], list[int](), 0
        for proposal in proposals:
            feed = self._drafted(proposal) if proposal.levels else self._pending(proposal.job, max_rows)
            guess = self._guess(proposal, min(max_rows - len(feed.tokens), MAX_OUTPUTS // len(proposals) - 1))
            rows += len(feed.tokens) + len(guess)
            outputs += range(rows - len(guess) - 1, rows)
            feeds.append(feed)
            guesses.append(guess)
        inputs = [feed._replace(tokens=[*feed.tokens, *guess]) for feed, guess in zip(feeds, guesses, strict=True)]
        shape = self._run(step, inputs, outputs)
        _record_progress(zip((each.job for each in proposals), feeds, strict=True))

        levels, grown = iter(self._candidates(shape, len(outputs))), []
        for proposal, guess in zip(proposals, guesses, strict=True):
            own = list(islice(levels, len(guess) + 1))
            if all(own) and not self._pending(proposal.job, 1).tokens:
                for level, guessed in zip_longest(own, guess):
                    proposal.add_level(level)
                    if proposal.last_token != guessed:
                        break
                proposal.passes += 1
                grown.append(proposal)
        return grown

    def _guess(self, proposal: Proposal, max_tokens: int) -> list[int]:
        """Return the lookup's likely tokens after the best path, for the model to check.

        A recurrent model gets none, because a wrong one could not be taken back out of its state.
        """
        if self._draft.is_recurrent:
            return []
        max_tokens = min(max_tokens, proposal.max_levels - len(proposal.levels) - 1)
        tokens = proposal.likeliest_path(tuple(proposal.best_path), MIN_GUESS_CHANCE, max_tokens)
        return list(takewhile(lambda token: token < self._draft.vocabulary_size, tokens))

    def _pending(self, job: Job, max_tokens: int) -> Feed:
        """Return the draft model's next input: up to `max_tokens` of the prompt and output that it has yet to read.

        The input has no tokens if the draft model is more than `MAX_BACKLOG_TOKENS` behind the target.
        """
        computed_tokens = job.sequence.draft_computed_tokens
        is_lost = job.computed_tokens - computed_tokens > MAX_BACKLOG_TOKENS
        tokens = [] if is_lost else job.tokens(computed_tokens, computed_tokens + max_tokens)
        last_token = self._draft.vocabulary_size - 1  # It stands in for the padding that only the target has.
        return Feed(job.sequence.holdings, computed_tokens, [min(token, last_token) for token in tokens])

    def _drafted(self, proposal: Proposal) -> Feed:
        """Return the input for the next position: the latest draft token, or all of them for a recurrent model.

        The KV of earlier draft tokens stays until it is overwritten, but recurrent state does not keep them.
        """
        kept = 0 if self._draft.is_recurrent else len(proposal.levels) - 1
        return Feed(
            proposal.job.sequence.holdings, proposal.job.length + kept, proposal.best_path[kept:], advances=False
        )


def _record_progress(feeds: Iterable[tuple[Job, Feed]]) -> None:
    for job, feed in feeds:
        if feed.advances:
            job.sequence.draft_computed_tokens = feed.computed_tokens + len(feed.tokens)

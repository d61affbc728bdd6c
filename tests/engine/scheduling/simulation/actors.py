"""Stand-ins for a client, a draft model and a prompt's compression. Each checks all that it is shown."""

from collections import Counter

from engine.errors import Trouble, Unserved
from engine.programs.kv_config import PAGE_TOKENS
from engine.protocol.request import CompressionUse, Sampling
from engine.scheduling.job import Compression, Job
from engine.speculation.proposal import Proposer
from statemachine import Event, Machine, State
from tests.engine.scheduling.simulation.devices import (
    END_TOKEN,
    Broken,
    slots_of,
    undisturbed_answer,
    undisturbed_logprobs,
)

# What can go wrong in one request's own work, and what its client must then be told.
FLAWS = {"parser": Trouble.INTERNAL, "grammar": Trouble.INTERNAL, "grammar limit": Trouble.GRAMMAR_FAILED}
PENALISED = Sampling(presence_penalty=1, repeat_penalty=1.1)


class FakeDraft(Proposer):
    """It reads for itself as a small model does, into its own part of each page."""

    def __init__(self, simulation):
        self.simulation, self.is_free = simulation, not simulation.assembly.model.draft

    def propose(self, proposals, step):
        self._read(dict.fromkeys(step.drafting, 1))
        self.simulation.mishap("proposer")

    def after_step(self, shape, last_rows):
        self.simulation.mishap("read")  # As an MTP draft reads the target's state, after any followup.

    def prefill(self, step):
        self._read({job: rows for job, rows in step.rows.items() if job not in step.drafting})

    def _read(self, rows_by_job):
        for pool in self.simulation.assembly.pools:
            assert pool.weights.keys() == pool.shard.weight_groups.keys() and not pool.unloaded, "the draft is parked"
        page_tokens = next(iter(self.simulation.assembly.model.page_bytes)).page_tokens
        for job, rows in rows_by_job.items() if not self.is_free else ():
            pages, start = job.sequence.holdings[0].pages, job.sequence.draft_computed_tokens
            for at in {*range(PAGE_TOKENS - 1, start, PAGE_TOKENS), start - 1} - {-1}:
                found = slots_of(pages[at // page_tokens]).get(("draft", at))
                assert [found] == job.tokens(at, at + 1), "the draft's state is wrong"
            for at, token in enumerate(job.tokens(start, start + rows) * job.may_draft, start):
                slots_of(pages[at // page_tokens])["draft", at], job.sequence.draft_computed_tokens = token, at + 1


class FakeCompression(Compression):
    """With `reads_whole`, the prompt turns out to be needed whole, which may be more than fits."""

    def __init__(self, simulation, prompt, windows, fails, reads_whole, max_tokens):
        super().__init__(len(prompt) // 20 + 9 if reads_whole else len(prompt) + 9)
        self.reads_whole = reads_whole
        self.is_too_long = len(prompt) > simulation.assembly.arrival.max_prompt_tokens(max_tokens)
        self.may_be_too_long = self.is_too_long or simulation.random.random() < 0.3
        self.simulation, self.result, self.windows, self.fails = simulation, prompt, windows, fails
        self.has_raised = False

    def advance(self):
        if self.error:
            return
        scoring = self.simulation.assembly.scoring
        self.simulation.drafter_runner.fill()
        assert scoring.weights.keys() == scoring.shard.weight_groups.keys(), "the drafter is parked"
        assert scoring.scratch.is_allocated and all(each.pages for each in scoring.windows) and not self.prompt
        try:
            self.simulation.mishap("launch")
        except Broken:
            self.has_raised = True
            raise
        self.windows -= 1
        if not self.windows and self.fails:
            self.error = Unserved(Trouble.COMPRESSION_FAILED, "no scores")
        elif not self.windows and self.reads_whole:
            self.prompt = self.result
            self.simulation.seen["too long to read whole" if self.is_too_long else "read whole"] += 1
        elif not self.windows:
            self.prompt, self.use = self.result, CompressionUse(20 * len(self.result), len(self.result))


class FlawedGrammar:
    """It allows every token, and raises from some length of the answer on."""

    def __init__(self, client):
        self.client = client

    def mask(self, output, drafted):
        if len(output) + len(drafted) >= self.client.flaw_at:
            if self.client.flaw == "grammar limit":
                raise Unserved(Trouble.GRAMMAR_FAILED, "planted")
            raise Broken("grammar")


class Client:
    """One request. With a `flaw`, it cannot get past `flaw_at` tokens of an answer."""

    def __init__(
        self,
        simulation,
        name,
        prompt,
        max_tokens,
        choices=1,
        stops=True,
        compression=None,
        flaw=None,
        is_penalised=False,
        **options,
    ):
        self.flaw, self.flaw_at = flaw, flaw and simulation.random.choice([0, 1, 3, 6])
        self.simulation, self.prompt, self.max_tokens, self.stops = simulation, prompt, max_tokens, stops
        self.promised, self.has_left, self.endings = False, False, Counter()
        self.arrived_s, self.compression = simulation.now_s, compression
        tokens, images = simulation.album.as_request(prompt) if simulation.album else (prompt, None)
        self.images, self.has_encoder_raised = images, False
        self.jobs = [
            Job(
                owner=self,
                machine=Machine(f"{name}/{seed}", simulation.now_s),
                prompt=tokens * (20 if compression else 1),
                images=images,
                max_tokens=max_tokens,
                sampling=PENALISED if is_penalised else Sampling(),
                seed=seed,
                message_ends={END_TOKEN},
                compressing=compression,
                constraint=FlawedGrammar(self) if flaw in ("grammar", "grammar limit") else None,
                **options,
            )
            for seed in range(choices)
        ]
        for job in self.jobs:
            job.prompt = self.jobs[0].prompt
        self.due_logprobs = {job: undisturbed_logprobs(prompt if job.prompt_logprobs else ()) for job in self.jobs}

    def started(self):
        is_allocated = all(ledger.all_allocated for ledger in self.simulation.assembly.ledgers)
        has_begun = any(job.admitted and (job.compressing or not job.admitted.may_resume) for job in self.jobs)
        assert is_allocated and has_begun, "an answer was promised before its memory was held"
        assert not any(job.exit and job.exit.event is Event.REFUSED for job in self.jobs), "a refused request began"
        self.promised = True

    def add_prompt_logprob(self, job, logprob):
        assert not self.has_left, "a cancel was lost"
        found = logprob.token, logprob.logprob
        assert found == next(self.due_logprobs[job], None), "a prompt's log-probability changed"
        self.simulation.seen["prompt logprob after preemption"] += job.sequence.was_preempted

    def add_token(self, job, pick):
        assert next(self.due_logprobs[job], None) is None, "a prompt's log-probability was skipped"
        assert not self.has_left, "a cancel was lost"
        if self.flaw and len(job.output) > self.flaw_at:
            assert self.flaw == "parser", "a token was sent that its grammar had not allowed"
            raise Broken("parser")
        return self.stops and pick.token == END_TOKEN

    def add_run(self, job, tokens):
        assert not self.has_left, "a cancel was lost"
        return not self.flaw and not (self.stops and END_TOKEN in tokens)

    def ended(self, job):
        for answer in self.jobs:
            if isinstance(answer.failure, AssertionError):  # The failure boundary caught it in `add_token`.
                raise answer.failure
        self.endings[job] += 1
        assert self.endings[job] == 1 and job.machine.ended and not job.admitted
        state, trouble, seen = job.machine.state, job.exit.error and job.exit.error.trouble, self.simulation.seen
        seen[trouble or state] += 1
        seen["cache hit"] += job.cache_use.cached_tokens > 0
        if state is State.REJECTED:
            assert not self.promised, "a request was refused after its first byte"
        if state is State.FAILED:
            assert trouble not in (Trouble.CONTEXT_EXCEEDED, Trouble.NEVER_FITS), (
                "it was too long only once it had begun"
            )
            is_its_own = self.compression and job.exit.error is self.compression.error
            has_raised = self.has_encoder_raised or (self.compression and self.compression.has_raised)
            if trouble is Trouble.INTERNAL and has_raised:
                is_its_own = True
            elif trouble is FLAWS.get(self.flaw):
                is_its_own = True
                seen[f"failed {self.flaw}"] += 1
            assert is_its_own or trouble in self.simulation.excuses, "a request was ended by a neighbour"
        if job.output:
            expected = undisturbed_answer(self.prompt, job.seed, len(job.output), self.stops)
            assert job.output == expected, "the answer changed"
        if state is State.DONE and job.is_pooled:
            assert {*job.vector} == {*undisturbed_answer(self.prompt, 0, 1)}, "the vector changed"
            assert State.DECODING not in job.machine.path
        elif state is State.DONE:
            assert not self.flaw or len(job.output) <= self.flaw_at, "a failed answer was reported as whole"
            assert len(job.output) == job.max_tokens or job.output[-1] == END_TOKEN, "the answer was cut short"

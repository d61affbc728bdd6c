"""The real scheduler, speculator and runner, a turn at a time, with scripted candidates and clock."""

import random
from collections import defaultdict
from functools import partial

from engine.backends.runner import Runner
from engine.execution.executor import Executor
from engine.loading.assembly import Assembly
from engine.memory.ledger import Ledger
from engine.memory.pool import MemoryPool
from engine.models.model import open_model
from engine.models.partition import Partition
from engine.programs.program import Purpose
from engine.protocol.request import Sampling
from engine.scheduling.job import Job, SampledToken
from engine.settings import NGRAM, EngineSettings
from engine.speculation.choice import proposers_for
from engine.speculation.pace import Pace
from engine.speculation.proposal import Candidate, Proposer
from engine.speculation.speculator import Speculator
from statemachine import Machine
from testkit.models.llama import EOS
from testkit.splits import Split

GREEDY = Sampling(temperature=0)


def raise_logged(event, exc_info, **fields):
    """Stands in for the error log, so that no failure boundary hides a failed test."""
    raise exc_info


class Eager(Pace):
    """Rows are free, so every width that is granted is used."""

    is_ready = True

    def step_s(self, rows):
        return 1.0

    def learn_step(self, streams, rows, seconds): ...


class Coach(Proposer):
    """Lets a proposer run, and then overwrites its candidates: random drafts are never right.

    For a random number of positions the true token is among the candidates, often not first; then it is not. A decoy
    that leads is stored first, so the accepted path must be moved. One always does in the first tree with room for it.
    """

    def __init__(self, proposer, truth_of, vocabulary, right_levels=None):
        self.proposer, self.is_free, self.truth_of, self.vocabulary = proposer, proposer.is_free, truth_of, vocabulary
        self.after_step, self.prefill, self.must_run = proposer.after_step, proposer.prefill, proposer.must_run
        self.random, self.right_levels, self.has_misled = random.Random(0), right_levels, False

    def propose(self, proposals, step):
        depths = [each.max_levels for each in proposals]
        self.proposer.propose(proposals, step)
        for proposal, depth in zip(proposals, depths, strict=True):
            truth = self.truth_of(proposal.job)[len(proposal.job.output) :][:depth]
            right = self.random.choice([0, 1, 3, 8, 64]) if self.right_levels is None else self.right_levels
            is_bushy = self.right_levels is None and self.random.random() < 0.7
            must_mislead = self.right_levels is None and not self.has_misled and len(truth) > 1
            if must_mislead:
                right, is_bushy, self.has_misled = max(right, 1), True, True
            proposal.levels, proposal.branches, proposal.after, leaders = [], True, None, {}
            for index, token in enumerate(truth):
                tokens = [(token + shift + (index >= right)) % self.vocabulary for shift in range(3 if is_bushy else 1)]
                proposal.levels.append([Candidate(each, 0.9 if each == token else 0.3) for each in tokens])
                if is_bushy and index < right and ((must_mislead and not index) or self.random.random() < 0.28):
                    leaders[tuple(truth[:index])] = tokens[1], token
            proposal.chances = partial(_with_leaders, proposal.chances, leaders)


def _with_leaders(chances_after, leaders, path):
    """Return the chances after `path`, with the decoy that `leaders` has for it just ahead of the true token.

    A better score would not do: the sampler's noise and the lookup count too, and both favour the true token.
    """
    chances = chances_after(path)
    if path in leaders:
        decoy, token = leaders[path]
        chances[decoy] = 1.001 * chances[token]
    return chances


class Rig:
    def __init__(self, target, *devices, placement=None, coach=None, pace=None, **settings):
        """`coach` is given the last proposer, and returns another. A draft model needs `no_lookup=False` to mix."""
        defaults = {"no_prefix_cache": True, "draft": NGRAM, "no_lookup": settings.get("draft", NGRAM) != NGRAM}
        self.settings = EngineSettings(model=str(target), **defaults | settings)
        self.model, self.trace, self.promised, self.now_s = open_model(self.settings), [], False, 0.0
        partition = Partition(self.model, (placement or Split()).site_of)
        self.pools = [
            MemoryPool(Ledger("rig", 2**40, each.footprint.granule_bytes), partition, each.footprint, site)
            for site, each in enumerate(devices)
        ]
        self.assembly = Assembly(partition, self.pools, self.settings, self._log, lambda: 0.0, host_budget_bytes=2**30)
        self.scheduler, self.runner = self.assembly.scheduler, Runner(partition, self.pools, devices)
        proposers = proposers_for(self.runner, with_lookup=not self.settings.no_lookup)
        if coach and proposers:
            proposers[-1] = coach(proposers[-1])
        speculator = Speculator(proposers, pace or Eager(), lambda: self.now_s, raise_logged)
        self.executor = Executor(self.runner, speculator, self.assembly.ledgers, self.assembly.host, lambda: self.now_s)
        self.picks, self.lines, self.moves = defaultdict(list), [], 0
        needs_followup = self.executor._needs_followup

        def count_moves(shape, lines):
            self.moves += any(line[-1] >= len(line) for line in lines.values())
            return needs_followup(shape, lines)

        self.executor._needs_followup = count_moves

    def __enter__(self):
        self.runner.load()
        return self

    def __exit__(self, *error):
        self.scheduler.close(cut_short=True)
        self.assembly.release_idle()
        for pool in self.pools:
            pool.release_weights()
            pool.release_fixed()
            assert error[0] or pool.ledger.leased_bytes == 0

    def submit(self, prompt, max_tokens, sampling=GREEDY, **options):
        options |= {"prompt": list(prompt), "max_tokens": max_tokens, "sampling": sampling}
        job = Job(
            owner=self, message_ends={EOS}, machine=Machine("rig", 0.0), seed=len(prompt), top_logprobs=1, **options
        )
        self.scheduler.submit([job])
        return job

    def turn(self):
        if step := self.scheduler.plan():
            self.executor.allocate(step)
            self.scheduler.on_allocated()
            lines = self.executor.run(step)
            self.lines += map(len, lines)
            self.scheduler.on_completed(lines)
        return step

    def finish(self):
        while self.turn():
            pass

    def watch_draft(self):
        """From now on, the logits of the first job's draft: a list of passes, by the length of its sequence."""
        seen, run = defaultdict(list), self.runner.run

        def run_and_note(shape, batches, *, followup=False):
            run(shape, batches, followup=followup)
            is_finished = followup or not self.model.op_list(shape).followup
            if shape.purpose is Purpose.DRAFT and batches[0].sampling_rows and is_finished:
                logits = self.runner.read(shape, self.model.draft.logits, range(len(batches[0].sampling_rows)))
                seen[self.scheduler.running[0].length].append(logits)

        self.runner.run = run_and_note
        return seen

    def events(self, name, **fields):
        return [each for event, each in self.trace if event == name and fields.items() <= each.items()]

    def _log(self, event, **fields):
        self.trace.append((event, fields))

    # As the owner of every job.

    def started(self):
        self.promised = True

    def add_run(self, job, tokens):
        self.picks[job] += map(SampledToken, tokens)
        return True

    def add_token(self, job, pick):
        self.picks[job].append(pick)
        return False

    def ended(self, job): ...

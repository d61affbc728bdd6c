"""The real scheduler, ledger, page pool, runner and state machine, on a fake clock and a fake device.

A run is a function of its seed. The fake device keeps a digest of each token in the KV slot that a real one would
write, and picks tokens from what it reads back through the pages. So a wrong page, a lost copy or a skipped row
changes the answer, and promise 2 is checked by equality with an answer worked out without any pages. For a hybrid,
each digest follows from the one in the recurrent state instead, so a state that is lost or shared changes it too.
Where the host runs a layer, it keeps digests of its own, and must arrive at the same picks.
Guesses are scripted trees. A row on trial leaves its digest on a tape, from which the sequel must put it in place.
"""

import random
from collections import Counter
from functools import cache

import numpy as np

from engine.assembly import Assembly
from engine.errors import Trouble
from engine.memory.footprint import Footprint
from engine.memory.ledger import Item, Ledger
from engine.memory.pool import MemoryPool
from engine.models.division import Division
from engine.placement import Placement
from engine.programs.batch import line_to
from engine.programs.operands import PAGE_TOKENS
from engine.programs.ops import Store
from engine.programs.program import Purpose, Shape
from engine.request import Sampling
from engine.runner import Runner
from engine.scheduling.arrival import ASSURED_OUTPUT_TOKENS
from engine.scheduling.job import Exit, Job
from engine.settings import EngineSettings
from engine.speculation.proposal import Proposer
from engine.speculation.speculator import Speculator
from engine.stepper import Stepper
from engine.units import MIB
from statemachine import Event, Machine, State
from tests.support.drafting import Coach, Eager

VOCABULARY, END_TOKEN = 400, 0


def next_token(digests_at_page_ends, seed):
    return hash((*digests_at_page_ends, seed)) % VOCABULARY


def undisturbed_answer(prompt, seed, limit):
    tokens, digest, page_ends = list(prompt), 0, {}
    for position in range(len(prompt) + limit - 1):
        digest = page_ends[position // PAGE_TOKENS] = hash((digest, tokens[position]))
        if position == len(tokens) - 1:
            tokens.append(next_token(page_ends.values(), seed))
            if tokens[-1] == END_TOKEN:
                break
    return tokens[len(prompt) :]


class FakeBuffer:
    def __init__(self, device, nbytes):
        self.device, self.nbytes, self.contents = device, nbytes, {}

    def read(self, offset, nbytes):
        assert offset + nbytes <= self.nbytes
        return self.contents.get(offset, np.empty(0)).view(np.uint8)[:nbytes]

    def write(self, offset, data):
        """What crosses between devices plays no part in the digests."""

    def copy_from(self, offset, source, source_offset, nbytes):
        assert not self.device.busy, "a page moved under a running step"
        self.device.copies += 1
        self.contents[offset] = dict(source.contents.get(source_offset, {}))

    def free(self):
        assert not self.device.busy, "memory was freed under a running step"
        self.device.held_bytes -= self.nbytes
        self.contents = None


class FakeDevice:
    def __init__(self, model, pool):
        self.model, self.budget_bytes, self.is_recurrent = model, pool.ledger.budget_bytes, pool.recurrent_bytes > 0
        self.picks = []
        self.held_bytes = self.taken_by_others_bytes = self.copies = self.sequels = 0
        self.busy = False

    def allocate(self, lease):
        assert self.held_bytes + lease.nbytes <= self.budget_bytes, "the device holds more than the budget"
        if self.held_bytes + lease.nbytes > self.budget_bytes - self.taken_by_others_bytes:
            raise MemoryError("taken")
        self.held_bytes += lease.nbytes
        return FakeBuffer(self, lease.nbytes)

    def upload(self, weight, slices, buffer):
        assert weight.offset + weight.nbytes <= buffer.nbytes

    def run(self, program, bindings, batch):
        assert program.scratch_bytes <= bindings.scratch.nbytes
        assert len(batch.rows) <= program.shape.rows and len(batch.draws) <= program.shape.outputs
        if program.resumes:
            return

        def page_of(row, slot):
            page = batch.pages[row.first_page + slot // PAGE_TOKENS]
            return page.slab.lease.buffer.contents.setdefault(page.offset, {})

        def digest(row, slot):
            return page_of(row, slot).get(slot % PAGE_TOKENS) if slot >= 0 else 0

        is_sequel = isinstance(program.ops[0], Store)
        if not is_sequel:
            self.tape = {}
        for run in batch.runs:
            state = run.recurrent.buffer.contents if self.is_recurrent else {}
            for index, row in enumerate(batch.rows[run.first_row : run.first_row + run.rows], run.first_row):
                if not is_sequel:
                    before = state.get(0) if self.is_recurrent and run.stored else digest(row, run.stored - 1)
                    self.tape[index] = hash((self.tape.get(row.parent, before), row.token))
                page_of(row, row.slot)[row.slot % PAGE_TOKENS] = self.tape[index]
            if run.advances:
                state[0] = self.tape[batch.visited(run)[-1]]
        if is_sequel:
            self.sequels += 1
            return

        picks = self.picks = []
        parents = [row.parent for row in batch.rows]
        for draw in batch.draws:
            row = batch.rows[draw.row]
            line = line_to(draw.row, parents) if program.shape.purpose is Purpose.VERIFY else []
            slots = {batch.rows[each].position: batch.rows[each].slot for each in line}
            page_ends = [*range(PAGE_TOKENS - 1, row.position, PAGE_TOKENS), row.position]
            picks.append(next_token([digest(row, slots.get(each, each)) for each in page_ends], draw.seed))
        if picks:
            bindings.scratch.contents[program.offsets[self.model.picks]] = np.array(picks, np.int32)


class Idle(Proposer):
    """Stands in for a draft model, which must be resident when it is asked to run."""

    def __init__(self, simulation):
        self.simulation, self.is_free = simulation, not simulation.parts.model.draft

    def propose(self, proposals, step):
        self.read_prompts(step)

    def read_prompts(self, step):
        for pool in self.simulation.parts.pools:
            assert pool.weights.keys() == pool.portion.weight_groups.keys() and not pool.unloaded, "the draft is parked"


class Client:
    """One request, checking all that it is told."""

    def __init__(self, simulation, name, prompt, max_tokens, choices=1, stops=True, draft_budget=None):
        self.simulation, self.prompt, self.max_tokens, self.stops = simulation, prompt, max_tokens, stops
        self.promised, self.endings = False, Counter()
        self.arrived_s = simulation.now_s
        self.jobs = [
            Job(
                owner=self,
                machine=Machine(f"{name}/{seed}", simulation.now_s),
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=Sampling(),
                seed=seed,
                draft_budget=draft_budget,
            )
            for seed in range(choices)
        ]

    def started(self):
        backed = all(pool.ledger.all_backed for pool in self.simulation.parts.pools)
        assert backed, "an answer was promised before its memory was held"
        assert not any(job.exit and job.exit.event is Event.REFUSED for job in self.jobs), "a refused request began"
        self.promised = True

    def picked(self, job, pick):
        return self.stops and pick.token == END_TOKEN

    def ended(self, job):
        self.endings[job] += 1
        assert self.endings[job] == 1 and job.machine.ended and not job.holdings
        state, trouble = job.machine.state, job.exit.error and job.exit.error.trouble
        self.simulation.seen[trouble or state] += 1
        if state is State.REJECTED:
            assert not self.promised, "a request was refused after its first byte"
        if state is State.FAILED:
            assert trouble in self.simulation.excuses, "a request was ended by a neighbour"
        if self.stops and job.output:
            expected = undisturbed_answer(self.prompt, job.seed, job.max_tokens)
            if state is not State.DONE:
                del expected[len(job.output) :]
            assert job.output == expected, "the answer changed"


class Simulation:
    def __init__(self, model, settings, ledger, seed=0, host_ledger=None):
        self.random = random.Random(seed)
        self.settings, self.ledger = settings, ledger
        self.now_s = 0.0
        self.seen = Counter()  # What happened, so that a test can tell that the hard cases were reached.
        self.excuses = set()  # Troubles from outside that have occurred, and so may end a stream.
        self.trace, self.clients, self.admissions = [], [], {}
        division = Division(model, Placement(layers=int(bool(host_ledger))).site_of)
        ledgers = filter(None, (ledger, host_ledger))
        pools = [MemoryPool(each, division, Footprint(), site) for site, each in enumerate(ledgers)]
        self.parts = Assembly(division, pools, settings, self._log, lambda: self.now_s)
        self.scheduler, self.pool = self.parts.scheduler, pools[0]
        self.devices = [FakeDevice(model, pool) for pool in pools]
        self.device = self.devices[0]
        self.runner = Runner(division, pools, self.devices)
        truth_of = cache(lambda job: undisturbed_answer(job.prompt, job.seed, job.max_tokens))
        speculator = Speculator(Coach(Idle(self), truth_of, VOCABULARY), Eager(), lambda: 0.0)
        self.stepper = Stepper(self.runner, speculator, lambda: 0.0)
        if model.draft and self.parts.fitting.draft_depth_tokens():
            self.parts.hold_persistent_draft(settings)
        self.runner.load()

    @classmethod
    def of_seed(cls, model, seed):
        choose = random.Random(seed).choice
        settings = EngineSettings(
            model="",
            max_ctx=choose([None, "fit", 700]),
            ubatch_size=choose([7, 32, 100, 512, 512]),
            max_running=choose([1, 3, 8, 16]),
            max_queue=choose([0, 4, 64]),
            queue_timeout=choose([2.0, 240.0]),
            budget=choose([0, 3, 15, 64] if not model.draft else [3, 15, 64]),
            draft_residency=choose(["auto", "persistent", "request-scoped"]),
        )
        ledger = Ledger("fake", 0, choose([4096, 2 * MIB]))
        weight_bytes = sum(ledger.charge(group.nbytes) for group in model.weight_groups if not group.role.is_draft)
        ledger.budget_bytes = weight_bytes + choose([7, 9, 12, 20, 40]) * MIB
        host_mib = choose([None, None, 5, 12])
        return cls(model, settings, ledger, seed, host_mib and Ledger("host", weight_bytes + host_mib * MIB, 4096))

    def run(self, requests):
        """Random arrivals and mishaps, then quiet until every request has ended."""
        while len(self.clients) < requests:
            self.turn(self._disturb)
        if self.random.random() < 0.2:
            self.excuses.add(Trouble.SHUTDOWN)
            self.turn(lambda: self.scheduler.close(cut_short=self.random.random() < 0.5))
        self.finish()
        return self

    def finish(self):
        for device in self.devices:
            device.taken_by_others_bytes = 0
        while self.turn():
            pass
        assert all(client.endings[job] == 1 for client in self.clients for job in client.jobs), "a request never ended"
        for pool, device in zip(self.parts.pools, self.devices, strict=True):
            draft_bytes = pool.cost(0, 0, Shape(1, 1), self.scheduler.holds_draft).get(Item.DRAFT, 0)
            assert device.held_bytes <= pool.ledger.leased_bytes == pool.weight_bytes + draft_bytes, "memory leaked"
            assert pool.unloaded or device.held_bytes == pool.ledger.leased_bytes, "memory leaked"

    def submit(self, prompt_tokens, max_tokens, **options):
        prompt = [self.random.randrange(VOCABULARY) for _ in range(prompt_tokens)]
        client = Client(self, len(self.clients), prompt, max_tokens, **options)
        self.clients.append(client)
        self.scheduler.submit(client.jobs)
        self._check_arrival(client)
        return client

    def turn(self, disturb=lambda: None):
        """One turn of the loop, with `disturb` wherever the real loop lets other tasks in. False if it was idle."""
        disturb()
        step = self.scheduler.plan()
        if step is None:
            assert not self.scheduler.waiting, "requests wait while nothing runs"
            self.now_s += 0.1
            return False
        assert self.scheduler.running[0] in step.rows, "the oldest request does not advance"
        streams = [job for job in self.scheduler.running if job.machine.state is State.DECODING]
        assert all(job in step.rows for job in streams), "a stream was stalled"
        self._check()

        self._set_busy(True)
        try:
            disturb()
            self.runner.back()
            self.scheduler.held()
            disturb()
            picks = self.stepper.run(step)
            assert self.devices[-1].picks == self.device.picks, "the answer changed on the host"
        except MemoryError as error:
            self._set_busy(False)
            self.scheduler.starve(str(error))
        else:
            self._set_busy(False)
            self.now_s += 0.01 + 0.001 * sum(step.rows.values())
            if disturb == self._disturb and self.random.random() < 0.002:
                self.excuses.add(Trouble.FAULT)
                self.scheduler.fault()
            else:
                self.scheduler.land(picks)
        for client in {job.owner: None for job in self.scheduler.waiting}:
            if self.now_s - client.arrived_s > self.settings.queue_timeout:
                self.scheduler.time_out(client.jobs)
        self._check()
        return True

    def _set_busy(self, busy):
        for device in self.devices:
            device.busy = busy

    def _disturb(self):
        roll, choose = self.random.random(), self.random.choice
        if roll < 0.012:
            for _ in range(choose([1, 1, 1, 6])):
                longest = choose([5, 70, 70, 300, 900, 3000])
                max_tokens = choose([1, 20, 150, 32_000, None])
                options = {"choices": choose([1, 1, 1, 3]), "draft_budget": choose([None, None, 0, 7])}
                self.submit(self.random.randint(1, longest), max_tokens, **options)
        elif roll < 0.015 and (jobs := [*self.scheduler.running, *self.scheduler.waiting]):
            self._leave(choose(jobs).owner)
        elif roll > 0.99 and (jobs := [job for job in self.scheduler.running if job.machine.state is State.PARKED]):
            self._leave(choose(jobs).owner)  # That state is too brief to be hit by chance.
        elif roll < 0.016:
            self.excuses.add(Trouble.MEMORY_TAKEN)
            choose(self.devices).taken_by_others_bytes = choose([0, 0, 3, 6]) * MIB

    def _leave(self, client):
        for job in client.jobs:
            self.seen[f"left in {job.machine.state}"] += 1
            self.scheduler.dismiss(job, Exit(Event.CANCELLED, "client_left"))

    def _check_arrival(self, client):
        """The decision must be that of a request alone: pinned here by what would and would not fit."""
        job, arrival, prompt_tokens = client.jobs[0], self.parts.arrival, len(client.prompt)
        trouble = job.exit and job.exit.error.trouble
        assert (trouble is Trouble.CONTEXT_EXCEEDED) == (prompt_tokens > arrival.max_ctx)
        too_long = prompt_tokens > arrival.max_prompt_tokens(client.max_tokens)
        assert (trouble in (Trouble.CONTEXT_EXCEEDED, Trouble.NEVER_FITS)) == too_long
        if not too_long:
            wanted = min(client.max_tokens or arrival.max_ctx, max(arrival.max_ctx - prompt_tokens, 1))
            assert min(wanted, ASSURED_OUTPUT_TOKENS) <= job.max_tokens <= wanted
            assert job.max_tokens == wanted or arrival.shortfall(prompt_tokens, job.max_tokens + 1)

    def _check(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        for site, (pool, device) in enumerate(zip(self.parts.pools, self.devices, strict=True)):
            ledger, holdings = pool.ledger, [job.holdings[site] for job in running]
            assert device.held_bytes <= ledger.leased_bytes <= ledger.peak_bytes <= ledger.budget_bytes
            places = [(page.slab, page.offset) for held in holdings for page in held.pages]
            assert len(set(places)) == len(places), "two jobs share a page"
            assert ledger.items[Item.KV] == pool.pages.bytes_for(len(places)), "pages leaked"
            states = {held.recurrent for held in holdings if held.recurrent}
            assert ledger.items[Item.RECURRENT] == sum(lease.nbytes for lease in states), "recurrent state leaked"
        assert len(running) <= self.settings.max_running
        assert all(job.machine.state is State.IDLE and not job.holdings for job in waiting)
        queued = {job.owner for job in waiting if not job.owner.promised}
        assert len(queued) <= self.settings.max_queue + self.settings.max_running, "the queue is not bounded"
        begun = [job for job in (*running, *waiting) if job.machine.request_id in self.admissions]
        ages = [self.admissions[job.machine.request_id] for job in begun]
        assert ages == sorted(ages), "a job lost its age"

    def _log(self, event, **fields):
        self.seen.update({event, fields.get("what", event)})
        self.trace.append((event, fields))
        if event == "admit":
            self.admissions.setdefault(fields["request_id"], len(self.admissions))
            earlier = self.clients[: int(fields["request_id"].split("/")[0])]
            passed_over = [client for client in earlier if all(job.machine.path == [State.IDLE] for job in client.jobs)]
            assert not passed_over, "a request was overtaken"

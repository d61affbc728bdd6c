"""The real scheduler, cache, ledgers, runner and state machine, on a fake clock and fake devices.

A run is a function of its seed.
"""

import random
from collections import Counter
from functools import cache

from engine.backends.runner import Runner
from engine.errors import Trouble
from engine.execution.executor import Executor
from engine.execution.outcome import carry_out
from engine.loading.assembly import Assembly
from engine.memory.ledger import Item, Ledger
from engine.memory.pool import MemoryPool
from engine.memory.transfer import Transfer
from engine.models.host_experts import ExpertOptions
from engine.models.layout import Role
from engine.models.partition import Partition
from engine.scheduling.job import Exit
from engine.settings import STREAMED_CHUNK_TOKENS, EngineSettings
from engine.speculation.ngram import NgramProposer
from engine.speculation.speculator import Speculator
from engine.units import GIB, MIB
from statemachine import Event, State
from testkit.drafting import Coach, Eager
from testkit.splits import Split
from tests.engine.scheduling.simulation import invariants
from tests.engine.scheduling.simulation.actors import FLAWS, Client, FakeCompression, FakeDraft
from tests.engine.scheduling.simulation.devices import (
    END_TOKEN,
    VOCABULARY,
    Broken,
    FakeDevice,
    FakeMemory,
    RunnerWithLogits,
    undisturbed_answer,
)
from tests.engine.scheduling.simulation.experts import FakeExpertDevice
from tests.engine.scheduling.simulation.footprints import FOOTPRINTS
from tests.engine.scheduling.simulation.images import Album, FakeImageRunner
from tests.engine.scheduling.simulation.moves import FakeFolder, FakeMover

MAX_IDLE_TRANSFERS = 200  # In a row, with no step between.
TICK_S = 0.004  # How often moves advance while no step runs.


def has_experts(model):
    return any(group.role is Role.EXPERTS for group in model.weight_groups)


@cache
def division_of(model, host_layers, other_cards):
    """Each other card has one of the last layers. The last card has the output head too, and any draft.

    If the host has a part of a model with experts, that is all the experts and no whole layer.
    """
    cuts = tuple(range(model.layer_count - other_cards, model.layer_count))
    if host_layers and has_experts(model):
        split = Split(expert_layers=model.layer_count, draft_site=other_cards, cuts=cuts)
        return Partition(model, split.site_of, ExpertOptions(other_cards + 1, STREAMED_CHUNK_TOKENS, caches=True))
    return Partition(model, Split(layers=host_layers, draft_site=other_cards, cuts=cuts).site_of)


class Simulation:
    def __init__(
        self,
        model,
        settings,
        ledger,
        seed=0,
        host_ledger=None,
        drafter=None,
        host_budget_bytes=0,
        footprint="cpu",
        other_cards=(),
    ):
        self.random = random.Random(seed)
        self.settings, self.ledger = settings, ledger
        self.now_s, self.mishap_chance, self.scale = 0.0, 0.0, 1
        self.seen = Counter()  # What happened, so that a test can tell that the hard cases were reached.
        self.excuses = set()  # Troubles from outside that have occurred, and so may end a stream.
        self.trace, self.clients, self.transfers = [], [], 0
        self.mover = FakeMover(self, seed)
        self.step_s = self.stalled_s = 0.0  # How long the last step took, and how long moves have held up the next.
        self.could_start = None  # The job that was first in line at the last step, if there was room for it.
        self.newcomers = set()  # The jobs that have been admitted since the last step.
        partition = division_of(model, int(bool(host_ledger)), len(other_cards))
        sites = [(card, FOOTPRINTS[footprint]) for card in (ledger, *other_cards)]
        sites += [(host_ledger, FOOTPRINTS["cpu"])] if host_ledger else []
        pools = [MemoryPool(each, partition, costs, site) for site, (each, costs) in enumerate(sites)]
        options = {"drafter": drafter, "host_budget_bytes": host_budget_bytes}
        self.assembly = assembly = Assembly(partition, pools, settings, self._log, lambda: self.now_s, **options)
        self.scheduler, self.pool = assembly.scheduler, pools[0]
        self.devices = [
            FakeExpertDevice(self, model, pool, seed)
            if partition.host_experts
            else FakeDevice(model, pool, self.mishap)
            for pool in pools
        ]
        self.memories = [*self.devices, *(FakeMemory(each, self.mishap) for each in assembly.ledgers[len(pools) :])]
        self.device = self.devices[0]
        self.runner = RunnerWithLogits(partition, pools, self.devices)
        self.drafter_runner = drafter and Runner(assembly.scoring.partition, [assembly.scoring], [self.device])
        self._make_executor(next(memory for memory in self.memories if memory.ledger is assembly.host))
        assembly.lease_at_start(settings)
        self.runner.load()
        if assembly.encoding:
            self.encoder_runner.fill()

    def _make_executor(self, host_memory):
        assembly, self.album, images = self.assembly, None, None
        if encoding := assembly.encoding:
            self.encoder_runner = Runner(encoding.partition, [encoding], [self.device])
            self.album, images = Album(self.random, assembly.model.has_bidirectional_images), FakeImageRunner(self)
        for device in self.devices:
            device.embeddings = self.device.embeddings
        truth_of = cache(lambda job: undisturbed_answer(job.owner.prompt, job.seed, job.max_tokens, job.owner.stops))
        lookup = [NgramProposer()] if assembly.model.draft else []
        proposers = [*lookup, Coach(FakeDraft(self), truth_of, VOCABULARY)]
        speculator = Speculator(proposers, Eager(), lambda: 0.0, self._log_error)
        self.executor = Executor(
            self.runner, speculator, assembly.ledgers, assembly.host, lambda: self.now_s, host_memory.allocate, images
        )

    @classmethod
    def of_seed(cls, model, seed, drafter=None, footprint="cpu", cards=1):
        choose = random.Random(seed).choice
        needs_card = cards > 1 or has_experts(model)
        ledger = Ledger(choose(["fake", "fake", "fake" if needs_card else "cpu"]), 0, choose([4096, 2 * MIB]))
        weight_bytes = sum(ledger.charge(group.nbytes) for group in model.weight_groups if not group.role.is_draft)
        scale = 40 if weight_bytes > GIB else 1  # Of prompts. Their state is larger again.
        unit_bytes = MIB if scale == 1 else 240 * MIB
        settings = EngineSettings(
            model="",
            max_ctx=choose([None, "fit", 700 * scale]),
            ubatch_size=choose([7, 32, 100, 512, 512] if not has_experts(model) else [100, 256, None, None])
            if scale == 1
            else 2048,
            max_running=choose([1, 3, 8, 16]),
            max_queue=choose([0, 4, 64, 64, 64]),
            queue_timeout=choose([2.0, 240.0, 240.0]),
            budget=choose([0, 3, 15, 64] if not model.draft else [3, 15, 64]),
            draft_residency=choose(["auto", "persistent", "request-scoped"]),
            no_prefix_cache=choose([False] * 5 + [True]),
            cache_ram=choose([None, None, 0, 3 * unit_bytes]),
        )
        standing_bytes = sum(map(ledger.charge, FOOTPRINTS[footprint].fixed_sizes(len(model.ops)).values()))
        ledger.budget_bytes = weight_bytes + standing_bytes + choose([7, 9, 12, 20, 40]) * unit_bytes
        host_bytes = choose([5, 12, 40]) * unit_bytes
        is_divided = ledger.device != "cpu" and scale == 1 and (choose([False, True]) or has_experts(model))
        is_divided &= not model.reads_whole  # All its KV would be on the host, and the fakes need some on the card.
        host_ledger = Ledger("cpu", weight_bytes + host_bytes, 4096) if is_divided else None
        other_cards = [
            Ledger(
                f"fake:{card}", weight_bytes + standing_bytes + choose([5, 9, 20]) * unit_bytes, ledger.granule_bytes
            )
            for card in range(1, cards)
        ]
        simulation = cls(model, settings, ledger, seed, host_ledger, drafter, host_bytes, footprint, other_cards)
        if drafter and sum(simulation.assembly.scoring.needs.values()) > ledger.budget_bytes:
            return cls.of_seed(model, seed, None, footprint, cards)  # Start-up would have refused it.
        simulation.scale, simulation.mishap_chance = scale, choose([0, 0, 0.002, 0.02])
        simulation.mover.speeds = choose([[None], [scale, 4 * scale, None], [scale, 10 * scale, None, None, None]])
        if disk_bytes := choose([0, 0, 20, 400]) * unit_bytes:
            simulation.use_disk(disk_bytes)
        return simulation

    @property
    def own_moves(self):
        return self.scheduler.moves.in_flight

    def use_disk(self, limit_bytes):
        self.assembly.cache.use_disk(FakeFolder(self, limit_bytes), b"")

    def run(self, requests):
        """Random arrivals and mishaps, then quiet until every request has ended."""
        while len(self.clients) < requests:
            if not self.turn(self._disturb):
                if self.random.random() < 0.15:
                    self.sleep()
                if self.assembly.cache.disk and self.random.random() < 0.5:
                    self.assembly.cache.clear()  # As a restart does.
                if self.random.random() < 0.15 and not self.assembly.model.pooling:  # It needs a stream.
                    self._take_memory_and_give_it_back()
                self._arrive()
        if self.random.random() < 0.2:
            self.excuses.add(Trouble.SHUTDOWN)
            self.turn(lambda: self.scheduler.close(cut_short=self.random.random() < 0.5))
        self.finish()
        self.assembly.release_idle()
        self.assembly.parking.park_all("end")
        for pool in self.assembly.pools:
            pool.release_fixed()
        invariants.check_nothing_is_left(self)
        return self

    def finish(self):
        self.mishap_chance = 0
        for memory in self.memories:
            memory.taken_by_others_bytes = 0
        while self.turn():
            pass
        assert all(client.endings[job] == 1 for client in self.clients for job in client.jobs), "a request never ended"
        for pool in self.assembly.pools:
            assert not pool.unloaded, "a model is half loaded"
            assert not pool.ledger.items[Item.SCRATCH] + pool.ledger.items[Item.SCORING], "scratch leaked"
            assert not pool.ledger.items[Item.STAGING], "staging buffers leaked"
            assert not pool.ledger.items[Item.ENCODING] + pool.ledger.items[Item.IMAGES], "an image leaked"
            assert not pool.ledger.items[Item.PENALTIES], "a history leaked"

    def submit(
        self, prompt_tokens, max_tokens, after=(), windows=0, may_ask_logprobs=False, with_images=False, **options
    ):
        """A prompt of this many new tokens after these. With `windows`, it is what is left after scoring as many."""
        text = self.random.choices(range(1, VOCABULARY), k=prompt_tokens)
        prompt, compression = [*after, *text], None
        if self.album and with_images:
            prompt = [*self.album.whole(after), *self.album.with_images(text)]
            if max(prompt) >= VOCABULARY:  # No route scores a prompt with images, and none is compressed.
                windows, may_ask_logprobs = 0, False
        if self.assembly.model.pooling:
            may_ask_logprobs = False
            max_tokens, options = 1, options | {"is_pooled": True, "flaw": None, "draft_budget": 0}
        if windows:
            roll = self.random.random()
            compression = FakeCompression(self, prompt, windows, roll < 0.05, roll > 0.75, max_tokens)
        if may_ask_logprobs and not windows and len(prompt) < 400 and len(self.clients) % 7 == 3:
            options["prompt_logprobs"] = True
        client = Client(self, len(self.clients), prompt, max_tokens, compression=compression, **options)
        self.clients.append(client)
        self.scheduler.submit(client.jobs)
        invariants.check_arrival(self, client)
        return client

    def sleep(self):
        if transfer := self.scheduler.plan_sleep("idle"):
            self._carry_out(transfer, lambda: None)
        for pool in self.assembly.pools:
            if pool is self.pool or pool.ledger is not self.assembly.host:
                assert pool.ledger.leased_bytes == sum(pool.fixed_sizes.values()), "it holds memory while asleep"
        self.seen["sleep"] += 1

    def turn(self, disturb=lambda: None):
        """One turn of the loop, with `disturb` wherever the real loop lets other tasks in. False if it was idle."""
        disturb()
        turn = self.scheduler.plan()
        if turn is None and self.scheduler.moves.in_flight:
            self._wait_for_moves()
            return True
        if turn is None:
            assert not self.scheduler.running, "requests wait for nothing"
            assert not self.scheduler.waiting, "requests wait while nothing runs"
            self.now_s += 0.1
            return False
        self.transfers = (self.transfers + 1) * isinstance(turn, Transfer)
        assert self.transfers < MAX_IDLE_TRANSFERS, "the oldest request does not advance"
        if not self.transfers:
            invariants.check_step(self, turn)
            invariants.check_first_in_line(self)
            self.newcomers.clear()
        self._carry_out(turn, disturb)
        for client in [job.owner for job in self.scheduler.waiting.next_of_each_request()]:
            if self.now_s - client.arrived_s > self.settings.queue_timeout:
                self.scheduler.time_out(client.jobs)
        invariants.check_memory(self)
        invariants.check_queue(self)
        return True

    def mishap(self, operation):
        """Fail an operation of a device, by chance. A "read" is of a step's results, and so after it has run."""
        if self.mishap_chance and self.random.random() < self.mishap_chance:
            self.seen[f"failed {operation}"] += 1
            is_refusal = operation == "allocation" or (operation in ("launch", "read") and self.random.random() < 0.5)
            if operation not in ("proposer", "move", "disk"):  # Those may end no request.
                self.excuses.add(Trouble.MEMORY_TAKEN if is_refusal else Trouble.FAULT)
            raise MemoryError(operation) if is_refusal else Broken(operation)

    def _wait_for_moves(self):
        wait_s = self.scheduler.moves.wait_s
        tick_s = TICK_S if wait_s is None else min(TICK_S, wait_s + 1e-12)
        self.now_s, self.stalled_s = self.now_s + tick_s, self.stalled_s + tick_s
        self.mover.advance()
        invariants.check_stall(self)
        invariants.check_memory(self)

    def _carry_out(self, turn, disturb):
        def unlocked(blocking, turn):
            self.device.embeddings.clear()
            for device in self.devices:
                device.penalised = []
            self._set_turn("transfer" if isinstance(turn, Transfer) else "step")
            try:
                disturb()
                self.mover.advance()
                picks = blocking(turn)
            finally:
                self._set_turn(None)
            if blocking == self.executor.run:
                for other in (each for each in self.devices[1:] if picks and each.kinds):
                    # A device whose layers all have a window picks nothing.
                    has_same_picks = other.picks == self.device.picks or not other.pool.pages.page_bytes
                    assert has_same_picks and other.tape == self.device.tape, "the answer changed on another device"
                if not isinstance(turn, Transfer):
                    self.seen["lookup without its draft"] += turn.width > self.assembly.planner.granted_width(turn)
                    self.seen["accepted beside a prompt"] += bool(turn.prompt_rows) and max(map(len, picks)) > 1
                    invariants.check_penalties(self, turn)
                    self.step_s, self.stalled_s = 0.01 + 0.001 * sum(turn.rows.values()), 0.0
                    self.now_s += self.step_s
            return picks

        outcome = carry_out(turn, self.scheduler, self.executor, unlocked, self.mover.start, self._log_error)
        self.seen[outcome.name.lower()] += 1

    def _log_error(self, event, exc_info, **fields):
        """Only planted faults may be survived. Anything else, such as a broken invariant, ends the run."""
        if not isinstance(exc_info, Broken):
            raise exc_info
        self.seen[f"logged {event}"] += 1

    def _set_turn(self, kind):
        for memory in self.memories:
            memory.turn = kind

    def _disturb(self):
        roll, choose = self.random.random(), self.random.choice
        if roll < 0.05:
            self._arrive()
        elif roll < 0.06 and (jobs := [*self.scheduler.running, *self.scheduler.waiting]):
            self._leave(choose(jobs).owner)
        elif roll > 0.99 and (jobs := [job for job in self.scheduler.running if job.machine.state is State.PARKED]):
            self._leave(choose(jobs).owner)  # That state is too brief to be hit by chance.
        elif roll < 0.064:
            self.excuses.add(Trouble.MEMORY_TAKEN)
            memory = choose(self.memories)
            memory.taken_by_others_bytes = int(choose([0, 0, 0, 0.1, 0.4, 0.9]) * memory.budget_bytes)

    def _take_memory_and_give_it_back(self):
        """Starve a stream for one turn. A newcomer must then be served without waiting for that stream to end."""
        mishap_chance, self.mishap_chance = self.mishap_chance, 0
        for memory in self.memories:
            memory.taken_by_others_bytes = 0
        stream, refusals = self.submit(5, 10, stops=False, draft_budget=0), self.seen["out_of_memory"]
        self.device.taken_by_others_bytes = self.device.budget_bytes
        while self.seen["out_of_memory"] == refusals and self.turn():
            pass
        self.device.taken_by_others_bytes = 0
        newcomer = self.submit(5, 1)
        has_room = self.settings.max_running > 1 and not stream.endings and not newcomer.endings
        if has_room and self.assembly.planner.has_room_for([*stream.jobs, *newcomer.jobs]):
            while not newcomer.endings:
                length = stream.jobs[0].length
                self.turn()
                if stream.jobs[0].length > length:  # Steps are slow here. A turn that waits for a move is only a tick.
                    self.now_s += 0.1
            is_served = newcomer.jobs[0].machine.state is State.DONE
            assert is_served and not stream.endings, "the scheduler stayed starved after memory returned"
            self.seen["served after memory returned"] += 1
        self.mishap_chance = mishap_chance

    def _arrive(self):
        choose = self.random.choice
        for _ in range(choose([1, 1, 1, 6])):
            longest = self.scale * choose([5, 20, 20, 70, 70, 70, 70, 300, choose([70, 900, 3000])])
            max_tokens = choose([1, 1, 2, 4, 4, 8, 8, 20, choose([3, 20, choose([150, 32_000, None])])])
            self.submit(
                self.random.randint(1, longest),
                max_tokens,
                after=self._history(),
                with_images=True,
                windows=choose([0, 0, 0, 1, 4]) * bool(self.assembly.scoring),
                may_ask_logprobs=True,
                choices=choose([1] * 7 + [choose([3, 3, 3, 9])]),
                draft_budget=choose([None, None, 0, 7]),
                uses_cache=choose([True] * 9 + [False]),
                is_penalised=len(self.clients) % 3 == 1 and not self.assembly.model.pooling,
                flaw=choose([None] * 40 + list(FLAWS)),
            )

    def _history(self):
        """Nothing, or an earlier conversation: whole, without its answer, or up to any point."""
        if not self.clients or (roll := self.random.random()) < 0.4:
            return []
        earlier = self.random.choice(self.clients[-8:])
        if roll < 0.7:
            return [*earlier.prompt, *earlier.jobs[0].output, END_TOKEN]
        return earlier.prompt[: -1 if roll < 0.85 else self.random.randrange(len(earlier.prompt))]

    def _leave(self, client):
        client.has_left = True
        for job in client.jobs:
            self.seen[f"left in {job.machine.state}"] += 1
            self.scheduler.dismiss(job, Exit(Event.CANCELLED, "client_left"))

    def _log(self, event, **fields):
        detail = fields.get("what") or fields.get("model") or fields.get("to")
        self.seen[f"{event} {detail}" if detail else event] += 1
        self.trace.append((event, fields))
        if event == "preempt" and fields["cause"] == "memory_short":
            assert fields["request_id"] not in self.newcomers, "a request was admitted, and preempted before any step"
        if event == "preempt":
            self.seen[f"preempt for {fields['cause']}"] += 1
        if event == "admit":
            self.newcomers.add(fields["request_id"])
            invariants.check_start(self, fields["request_id"])

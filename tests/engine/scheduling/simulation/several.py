"""Several models on the same fake devices, with the real rotation and rules of sharing. A run depends on its seed."""

import random
from collections import Counter
from functools import partial

from engine.backends.runner import Runner
from engine.errors import Trouble
from engine.loading.assembly import Assembly
from engine.loading.shared import SharedDevices
from engine.memory.account import Account
from engine.memory.ledger import Item, Ledger
from engine.memory.pool import MemoryPool
from engine.memory.transfer import Transfer
from engine.scheduling.rotation import Rotation
from engine.settings import EngineSettings
from engine.units import MIB
from tests.engine.scheduling.simulation import invariants
from tests.engine.scheduling.simulation.devices import (
    FakeDevice,
    FakeMemory,
    RunnerWithLogits,
)
from tests.engine.scheduling.simulation.experts import BUFFER_SPAN, FakeExpertDevice
from tests.engine.scheduling.simulation.footprints import FOOTPRINTS
from tests.engine.scheduling.simulation.moves import FakeFolder, FakeMover
from tests.engine.scheduling.simulation.world import MAX_IDLE_TRANSFERS, TICK_S, Simulation, division_of, has_experts


class SharedDevice(FakeDevice):
    """One model's view of a device, whose memory is every model's."""

    def __init__(self, model, pool, memory):
        super().__init__(model, pool, memory.mishap)
        self._memory = memory

    def allocate(self, lease):
        buffer = self._memory.allocate(lease)
        if lease.item is not Item.PENALTIES:
            buffer.write = self.on_write
        return buffer

    def copy_in(self, buffer, source, offset, nbytes):
        buffer.write(offset, source.read(offset, nbytes))


class SharedExpertDevice(FakeExpertDevice):
    """The same for a model with experts on the host."""

    copy_in = SharedDevice.copy_in

    def __init__(self, tenant, model, pool, memory):
        super().__init__(tenant, model, pool, seed=0)
        self._memory, self._can_pin = memory, True

    def allocate(self, lease):
        buffer, number = self._memory.allocate(lease), next(self._numbers)
        buffer.address, self._buffers[number] = number * BUFFER_SPAN, buffer
        return buffer

    def fetch(self, buffer, offset, source, source_offset, nbytes):
        assert source.contents is not None, "experts were copied from memory that is gone"
        buffer.contents[offset] = source, source_offset
        return lambda: None


class Tenant(Simulation):
    """One model and its clients. The clock, the dice, the memory and the mover are the server's."""

    def __init__(self, server, settings, pools, drafter):
        self.server, self.settings, self.scale = server, settings, 1
        self.trace, self.clients, self.newcomers = [], [], set()
        partition, host = pools[0]._partition, Account(server.ledgers["cpu"])
        self.assembly = assembly = Assembly(
            partition, pools, settings, self._log, lambda: server.now_s, host=host, drafter=drafter
        )
        self.scheduler, self.pool = assembly.scheduler, pools[0]
        device = partial(SharedExpertDevice, self) if partition.host_experts else SharedDevice
        self.devices = [device(partition.model, pool, server.memory_of[pool.ledger.device]) for pool in pools]
        self.device, self.runner = self.devices[0], RunnerWithLogits(partition, pools, self.devices)
        self.drafter_runner = drafter and Runner(assembly.scoring.partition, [assembly.scoring], [self.device])
        self._make_executor(server.memory_of["cpu"])

    def __getattr__(self, name):
        return getattr(self.server, name)

    now_s = property(lambda self: self.server.now_s, lambda self, value: setattr(self.server, "now_s", value))

    @property
    def own_moves(self):
        return [move for move in self.scheduler.moves.in_flight if move in self.assembly.store.moves_to_host]


class Server:
    """`models` are (model, settings, main device, layers on the host, prompt drafter). `ledgers` must have `cpu`."""

    mishap = Simulation.mishap

    def __init__(self, models, ledgers, seed=0, footprint="cpu", disk_bytes=0):
        self.random, self.seen, self.excuses = random.Random(seed), Counter(), set()
        self.now_s, self.mishap_chance, self.transfers = 0.0, 0.0, 0
        self.ledgers = {ledger.device: ledger for ledger in ledgers}
        self.memory_of = {ledger.device: FakeMemory(ledger, self.mishap) for ledger in ledgers}
        self.memories, self.mover = list(self.memory_of.values()), FakeMover(self, seed)
        pools = [self._pools(model, device, host_layers, footprint) for model, _, device, host_layers, _ in models]
        shared = SharedDevices(pool for its in pools for pool in its)
        for its in pools:
            shared.share_fixed(its)
        self.tenants = [Tenant(self, each[1], its, each[4]) for each, its in zip(models, pools, strict=True)]
        self.rotation, self.executor = Rotation([each.assembly for each in self.tenants]), self.tenants[0].executor
        folder = FakeFolder(self, disk_bytes)
        for index, tenant in enumerate(self.tenants):
            tenant.assembly.lease_at_start(tenant.settings)
            tenant.runner.allocate()
            tenant.runner.fill()
            if tenant.assembly.encoding:
                tenant.encoder_runner.fill()
            if disk_bytes:
                tenant.assembly.cache.use_disk(folder, bytes([index]))

    def _pools(self, model, device, host_layers, footprint):
        partition = division_of(model, host_layers, 0)
        sites = [(device, "cpu" if device == "cpu" else footprint), *[("cpu", "cpu")] * host_layers]
        return [
            MemoryPool(Account(self.ledgers[name]), partition, FOOTPRINTS[costs], site)
            for site, (name, costs) in enumerate(sites)
        ]

    @classmethod
    def of_seed(cls, models, seed, drafter, footprint):
        choose = random.Random(seed).choice
        card, host = Ledger("fake", 0, choose([4096, 2 * MIB])), Ledger("cpu", 0, 4096)
        devices = choose([["fake"], ["fake"], ["cpu"], ["fake", "fake", "cpu"]])
        chosen = []
        for _ in range(choose([2, 3, 3])):
            settings = EngineSettings(
                model="",
                ubatch_size=choose([32, 100, 512]),
                max_running=choose([1, 3, 8]),
                max_queue=choose([4, 64, 64]),
                queue_timeout=choose([2.0, 240.0, 240.0]),
                budget=choose([3, 15]),
                draft_residency=choose(["auto", "persistent", "request-scoped"]),
                cache_ram=choose([None, None, 3 * MIB]),
            )
            device = choose(devices)
            host_layers, model = choose([0, 0, 1]) * (device != "cpu"), choose(models)
            host_layers *= not model.reads_whole  # The fakes need some of its KV on the card.
            if has_experts(model):
                device, host_layers = "fake", 1
            its_drafter = choose([None, None, drafter])
            chosen.append((model, settings, device, host_layers, None if model.pooling else its_drafter))
        for ledger in (card, host):
            sizes = [sum(ledger.charge(group.nbytes) for group in model.weight_groups) for model, *_ in chosen]
            fixed = FOOTPRINTS[footprint].fixed_sizes(max(len(model.ops) for model, *_ in chosen))
            ledger.budget_bytes = choose([max, max, sum])(sizes) + sum(map(ledger.charge, fixed.values()))
            ledger.budget_bytes += choose([9, 12, 20, 40]) * MIB
        server = cls(chosen, [card, host], seed, footprint, choose([0, 0, 20, 400]) * MIB)
        scorings = filter(None, (each.assembly.scoring for each in server.tenants))
        if any(sum(each.needs.values()) > each.ledger.budget_bytes for each in scorings):
            return cls.of_seed(models, seed, None, footprint)  # Start-up would have refused it.
        server.mishap_chance = choose([0, 0, 0.002, 0.02])
        server.mover.speeds = choose([[None], [1, 4, None]])
        return server

    def run(self, requests):
        """Random arrivals and mishaps, then quiet until every request has ended."""
        while sum(len(each.clients) for each in self.tenants) < requests:
            if not self.turn(lambda: self.random.choice(self.tenants)._disturb()):
                if self.random.random() < 0.15:
                    self.sleep()
                for tenant in self.random.sample(self.tenants, self.random.choice([1, 2])):
                    tenant._arrive()
        if self.random.random() < 0.2:
            self.excuses.add(Trouble.SHUTDOWN)
            self.turn(lambda: [each.scheduler.close(cut_short=True) for each in self.tenants])
        self.finish()
        for tenant in self.tenants:
            tenant.assembly.release_idle()
            tenant.assembly.parking.park_all("end")
            for pool in tenant.assembly.pools:
                pool.release_fixed()
        invariants.check_nothing_is_left(self)
        return self

    def finish(self):
        self.mishap_chance = 0
        for memory in self.memories:
            memory.taken_by_others_bytes = 0
        while self.turn():
            pass
        for tenant in self.tenants:
            assert all(each.endings[job] == 1 for each in tenant.clients for job in each.jobs), "a request never ended"
            assert not any(ledger.items[Item.SCRATCH] for ledger in tenant.assembly.ledgers), "scratch leaked"

    def sleep(self):
        for index, tenant in enumerate(self.tenants):
            if transfer := tenant.scheduler.plan_sleep("idle"):
                self._carry_out(index, transfer, lambda: None)
        if card := self.ledgers.get("fake"):
            assert card.leased_bytes == card.items[Item.INPUTS] + card.items[Item.GRAPHS], "it holds memory asleep"
        self.seen["sleep"] += 1

    def turn(self, disturb=lambda: None):
        """One turn of the loop, as in `Simulation.turn`. False if it was idle."""
        disturb()
        planned = self.rotation.plan()
        if planned is None and not self.rotation.moves.in_flight:
            assert not self.rotation.is_running and not self.rotation.is_waiting, "requests wait for nothing"
            self.now_s += 0.1
            return False
        if planned is None:
            self.now_s += TICK_S
            self.mover.advance()
        else:
            index, action = planned
            self.transfers = (self.transfers + 1) * isinstance(action, Transfer)
            assert self.transfers < MAX_IDLE_TRANSFERS, "the oldest request does not advance"
            if not self.transfers:
                invariants.check_step(self.tenants[index], action)
                self.tenants[index].newcomers.clear()
                self.seen["models side by side"] += sum(bool(each.scheduler.running) for each in self.tenants) > 1
            self._carry_out(index, action, disturb)
        for tenant in self.tenants:
            for client in [job.owner for job in tenant.scheduler.waiting.next_of_each_request()]:
                if self.now_s - client.arrived_s > tenant.settings.queue_timeout:
                    tenant.scheduler.time_out(client.jobs)
            invariants.check_memory(tenant)
            invariants.check_queue(tenant)
        for ledger in self.ledgers.values():
            accounts = (each for tenant in self.tenants for each in tenant.assembly.ledgers if each.whole is ledger)
            assert sum((each.items for each in accounts), Counter()) == +ledger.items, "a lease has no owner"
        return True

    def _carry_out(self, index, action, disturb):
        bystanders = self.rotation.hold_others(index, action)
        self.tenants[index]._carry_out(action, disturb)
        self.rotation.release_others(bystanders)

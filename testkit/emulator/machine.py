"""The emulated driver's state: its cards, their memory accounts, and whether the process has had a fatal error."""

import os
import re
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

from engine.units import GIB, KIB, MIB, round_up
from testkit.emulator import build, errors, mappings
from testkit.emulator.errors import CUDARuntimeError, require
from testkit.emulator.faults import Faults

DEFAULTS = {"cards": "24GiB", "capability": "86", "order": "shuffled", "sanitize": "", "count": "", "control": ""}
DEFAULTS |= {"peers": "none", "pinning": "allowed"}
GRANULE_BYTES = 2 * MIB
MAX_CONTEXT_BYTES = 256 * MIB
CODE_BYTES_PER_KERNEL = 64 * KIB
GRAPH_BYTES_PER_LAUNCH = 4 * KIB
MAX_SHARED_BYTES = {75: 64 * KIB, 80: 163 * KIB, 90: 227 * KIB}


def variables_for(settings):
    """Settings as environment variables."""
    if unknown := settings.keys() - DEFAULTS.keys():
        raise TypeError(f"the emulator has no setting {unknown.pop()}")
    return {f"EMULATOR_{name.upper()}": str(value or "") for name, value in settings.items()}


@dataclass
class Counts:
    launches: int = 0  # Outside graphs.
    replays: int = 0
    waits: int = 0  # For a stream, or for an event that the card has not reached.
    captures: int = 0
    allocations: int = 0
    live_bytes: int = 0  # Of device allocations, as they were asked for.
    live_graphs: int = 0
    pinned_bytes: int = 0
    registered_bytes: int = 0  # Of the host's own memory that has been pinned.
    peer_copies: int = 0


class Card:
    def __init__(self, machine, ordinal, total_bytes):
        self.machine, self.ordinal, self.total_bytes = machine, ordinal, total_bytes
        self.context_bytes = round_up(min(MAX_CONTEXT_BYTES, total_bytes // 16), GRANULE_BYTES)
        self.has_context = False
        self.used_bytes = 0
        self.peers = set()  # The ordinals of the cards whose memory it may read.
        self.captures = set()  # The streams that are capturing.

    @property
    def free_bytes(self):
        return max(0, self.total_bytes - self.used_bytes - self.machine.faults.taken_bytes(self.ordinal))

    def charge(self, nbytes):
        if nbytes > self.free_bytes:
            raise CUDARuntimeError(errors.OUT_OF_MEMORY)
        self.used_bytes += nbytes

    def forbid_capture(self, action):
        require(not self.captures, f"{action} during a capture")


class Machine:
    def __init__(self, **settings):
        variables = os.environ | variables_for(settings)
        chosen = {name: variables.get(f"EMULATOR_{name.upper()}") or usual for name, usual in DEFAULTS.items()}
        self.has_driver = chosen["cards"] != "no-driver"
        sizes = [] if chosen["cards"] in ("none", "no-driver") else chosen["cards"].split(",")
        if (visible := variables.get("CUDA_VISIBLE_DEVICES")) is not None:
            sizes = [sizes[int(index)] for index in visible.split(",") if index and int(index) < len(sizes)]
        self.cards = [Card(self, ordinal, _parse_size(size)) for ordinal, size in enumerate(sizes)]
        self.capability = int(chosen["capability"])
        self.max_shared_bytes = MAX_SHARED_BYTES.get(self.capability, 99 * KIB)
        self.order, self.peers, self.pinning = chosen["order"], chosen["peers"], chosen["pinning"]
        self.sanitize = chosen["sanitize"] not in ("", "0")
        self.is_counting = chosen["count"] not in ("", "0")
        self.build_flags = build.COUNTING if self.is_counting else build.SANITIZED if self.sanitize else build.FAST
        self.warp_counts = []  # If it is counting: for each launch, the kernel's name and kernels.WARP_COUNTS.
        self.faults = Faults(chosen["control"] or None)
        self.counts = Counts()
        self.driver_version, self.compiler_version = 13000, (13, 0)
        self.clock_ms, self.duration_ms = 0.0, lambda kernel_name: 1.0  # What events see. It is no estimate.
        self.skips_kernels = False
        self.ruined = False
        self.allocator = None
        self.thread = threading.local()
        self._live = {}  # Each allocation's size, by its address.
        self._owners = {}  # The card of each, or None if it is pinned on the host.

    @contextmanager
    def skipping_kernels(self, skips=True):
        """Launches are checked, and pass the time, but compute nothing. So start-up cannot check their results."""
        self.skips_kernels = skips
        try:
            with patch("engine.backends.cuda.check.checker.Checker.check") if skips else nullcontext():
                yield
        finally:
            self.skips_kernels = False

    def run_kernel(self, run, order):
        if self.is_counting:
            self.warp_counts.append((run.kernel_name, run(order, list(self._live.items()))))
        else:
            run(order)

    def visible_cards(self):
        if not self.cards:
            raise CUDARuntimeError(errors.NO_DEVICE if self.has_driver else errors.INSUFFICIENT_DRIVER)
        return self.cards

    def card(self, ordinal):
        if not 0 <= ordinal < len(self.visible_cards()):
            raise CUDARuntimeError(errors.INVALID_DEVICE)
        return self.cards[ordinal]

    def use(self, ordinal):
        card = self.card(ordinal)
        if not card.has_context:
            card.charge(card.context_bytes)
            card.has_context = True
        self.thread.card = card

    def enter(self, owner=None, error=CUDARuntimeError):
        """Begin a call on something of `owner`'s, and return the current card.

        CUDA gives a new thread card 0. Here it has none, so that forgetting to choose shows with a single card too.
        """
        self.visible_cards()
        card = getattr(self.thread, "card", None)
        require(card is not None, "no device has been made current on this thread")
        require(owner in (None, card), f"device {card.ordinal} is current on this thread, and the call is for another")
        self.forbid_ruin(error)
        return card

    def forbid_ruin(self, error=CUDARuntimeError):
        """Even freeing fails after a fatal error. In a destructor, that puts a bare traceback on standard error."""
        if self.ruined:
            raise error(errors.ILLEGAL_ADDRESS)

    def map(self, nbytes, card=None):
        require(nbytes > 0, "an allocation of no bytes, which has no address")
        address = mappings.map_garbage(nbytes)
        self._owners[address], self._live[address] = card, nbytes
        return address

    def unmap(self, address):
        mappings.unmap(address, self._live.pop(address))
        del self._owners[address]

    def register(self, address, nbytes):
        require(address not in self._live, "the memory is pinned already")
        self._owners[address], self._live[address] = None, nbytes
        self.counts.registered_bytes += nbytes

    def unregister(self, address):
        require(address in self._live, "the memory is not pinned")
        self.counts.registered_bytes -= self._live.pop(address)
        del self._owners[address]

    def require_live(self, address, nbytes, role, card):
        """One end of a copy must lie in one allocation, of `card` or of pinned memory."""
        starts = [start for start, size in self._live.copy().items() if start <= address <= start + size - nbytes]
        require(starts, f"the {role} of a copy, {nbytes} bytes at {address:#x}, is not inside one live allocation")
        require(self._owners.get(starts[0]) in (None, card), f"the {role} of a copy is not on device {card.ordinal}")


def _parse_size(text):
    if not (size := re.fullmatch(r"(\d+)(GiB|MiB|)", text.strip())):
        raise ValueError(f"{text!r} is not a card's size, such as 24GiB or 512MiB")
    return int(size[1]) * {"GiB": GIB, "MiB": MIB, "": 1}[size[2]]


current = Machine()

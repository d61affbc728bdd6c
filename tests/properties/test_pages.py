"""The page allocator as a state machine, with what tests/memory leaves out: exchanges, and slabs not yet backed."""

from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.memory.ledger import Ledger
from engine.memory.pages import PagePool
from engine.units import GIB, KIB, MIB


class Tags:
    """A buffer that holds one value for each page."""

    def __init__(self, lease):
        self.by_offset = {}

    def copy_from(self, offset, source, source_offset, nbytes):
        self.by_offset[offset] = source.by_offset.get(source_offset)

    def free(self):
        del self.by_offset


class Pages(RuleBasedStateMachine):
    @initialize(page_bytes=st.sampled_from((300 * KIB, 1440 * KIB, 3 * MIB)), granule=st.sampled_from((4096, 2 * MIB)))
    def begin(self, page_bytes, granule):
        self.ledger = Ledger("test", 64 * GIB, granule)
        self.pool, self.tags, self.fresh_tags = PagePool(self.ledger, page_bytes), {}, count()

    @rule(pages=st.integers(0, 12))
    def take(self, pages):
        taken = self.pool.take(pages)
        assert len(taken) == pages
        self.tags |= dict.fromkeys(taken)

    @rule()
    def run_a_step(self):
        self.ledger.back(Tags)
        for page in self.tags:
            self.tags[page] = page.slab.lease.buffer.by_offset[page.offset] = next(self.fresh_tags)

    @rule(rng=st.randoms(use_true_random=True), share=st.sampled_from((0.1, 0.5, 1)))
    def release(self, rng, share):
        leaving = [page for page in self.tags if rng.random() < share]
        self.pool.release(leaving)
        for page in leaving:
            del self.tags[page]

    @precondition(lambda self: len(self.tags) > 1)
    @rule(rng=st.randoms(use_true_random=True))
    def exchange(self, rng):
        one, other = rng.sample(list(self.tags), 2)
        one.exchange(other)
        self.tags[one], self.tags[other] = self.tags[other], self.tags[one]

    @invariant()
    def each_page_has_a_place_of_its_own_and_what_was_written_there(self):
        assert len({(page.slab, page.offset) for page in self.tags}) == len(self.tags) == self.pool.live_pages
        for page, tag in self.tags.items():
            assert page.offset % self.pool.page_bytes == 0
            assert page.offset + self.pool.page_bytes <= page.slab.lease.nbytes
            assert tag is None or page.slab.lease.buffer.by_offset[page.offset] == tag

    @invariant()
    def the_cost_depends_on_their_number_alone(self):
        assert self.ledger.leased_bytes == self.pool.bytes_for(len(self.tags))
        assert 0 <= self.pool.pages_within(self.ledger.leased_bytes) - len(self.tags) < self.pool.pages_per_slab

    def teardown(self):
        if hasattr(self, "pool"):
            self.pool.release(list(self.tags))
            assert self.ledger.leased_bytes == 0


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=50, stateful_step_count=25)

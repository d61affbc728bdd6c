"""The page allocator under random operations, including page exchanges and slabs that are not yet allocated."""

import random
from array import array
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from engine.memory.ledger import Ledger
from engine.memory.pages import Page, PageAddresses, PagePool
from engine.units import GIB, KIB, MIB


class Tags:
    """A buffer that holds one value for each page."""

    def __init__(self, lease, address=0):
        self.by_offset, self.address = {}, address

    def copy_from(self, offset, source, source_offset, nbytes):
        self.by_offset[offset] = source.by_offset.get(source_offset)

    def free(self):
        del self.by_offset


@given(st.integers(), st.sampled_from((300 * KIB, 700 * KIB, 3 * MIB)), st.sampled_from((4 * KIB, 2 * MIB)))
def test_each_page_keeps_a_place_and_its_contents_and_the_cost_follows_their_number(seed, page_bytes, granule_bytes):
    rng, ledger = random.Random(seed), Ledger("test", 64 * GIB, granule_bytes)
    pool, tags = PagePool(ledger, page_bytes), {}
    for move in rng.choices(("take", "write", "release", "exchange"), k=60):
        if move == "take":
            tags |= dict.fromkeys(pool.take(rng.randrange(12)))
        elif move == "write":
            ledger.allocate(Tags)
            for page in tags:
                tags[page] = page.slab.lease.buffer.by_offset[page.offset] = object()
        elif move == "release":
            leaving = rng.sample(list(tags), rng.randint(0, len(tags)))
            pool.release(leaving)
            tags = {page: tag for page, tag in tags.items() if page not in leaving}
        elif len(tags) > 1:
            one, other = rng.sample(list(tags), 2)
            one.exchange(other)
            tags[one], tags[other] = tags[other], tags[one]

        assert len({(page.slab, page.offset) for page in tags}) == len(tags) == pool.live_pages
        for page, tag in tags.items():
            assert page.offset % page_bytes == 0 and page.offset + page_bytes <= page.slab.lease.nbytes
            assert tag is None or page.slab.lease.buffer.by_offset[page.offset] is tag
        assert ledger.leased_bytes == pool.bytes_for(len(tags))
        assert 0 <= ledger.leased_bytes // pool.slab_bytes * pool.pages_per_slab - len(tags) < pool.pages_per_slab
    pool.release(list(tags))
    assert ledger.leased_bytes == 0


@given(st.integers())
def test_packed_addresses_follow_a_table_as_it_grows_changes_and_moves(seed):
    rng, ledger, starts = random.Random(seed), Ledger("test", 64 * GIB, 2 * MIB), count(GIB, GIB)
    pool, addresses, table = PagePool(ledger, 700 * KIB), PageAddresses(), []
    for move in rng.choices(("grow", "pad", "release", "exchange", "shuffle", "nothing"), k=40):
        pages = list(filter(None, table))
        if move == "grow":
            table += pool.take(rng.randrange(5))
            ledger.allocate(lambda lease: Tags(lease, next(starts)))
        elif move == "pad":
            table.append(None)
        elif move == "release" and pages:
            table.remove(page := rng.choice(pages))
            pool.release([page])
        elif move == "exchange" and len(pages) > 1:
            Page.exchange(*rng.sample(pages, 2))
        elif move == "shuffle":
            rng.shuffle(table)
        expected = [page.slab.lease.buffer.address + page.offset if page else 0 for page in table]
        assert array("Q", addresses.packed(table)).tolist() == expected

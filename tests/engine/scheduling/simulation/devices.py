"""A device that keeps a digest of each token in the KV slot that a real one would write.

It picks tokens from what it reads back through the pages. So a wrong page, a lost copy or a skipped row changes the
answer, and promise 2 is checked by equality with an answer worked out without any pages. For a hybrid, each digest
follows from the one in the recurrent state instead, so a state that is lost or shared changes it too. Each device
that runs a layer keeps digests of its own. A row on trial leaves its digest on a tape, for the followup to put in
place. Each kind of page with a window gets the digests too, and they must read back the same wherever a row sees them.
"""

from functools import cache

import numpy as np

from engine.backends.batch import path_to
from engine.backends.runner import Runner
from engine.memory.ledger import Item
from engine.programs.kv_config import PAGE_TOKENS
from engine.programs.ops import Convolve, Sample, StoreKV
from engine.programs.program import Purpose

VOCABULARY, END_TOKEN = 400, 0


class Broken(Exception):
    """A fault that the simulation has planted."""


def next_token(digests_at_page_ends, seed):
    return hash((*digests_at_page_ends, seed)) % VOCABULARY


def undisturbed_answer(prompt, seed, limit, stops=True):
    tokens, digest, page_ends = list(prompt), 0, {}
    for position in range(len(prompt) + limit - 1):
        digest = page_ends[position // PAGE_TOKENS] = hash((digest, tokens[position]))
        if position == len(tokens) - 1:
            tokens.append(next_token(page_ends.values(), seed))
            if stops and tokens[-1] == END_TOKEN:
                break
    return tokens[len(prompt) :]


def logit_of(token, likeliest):
    return np.float32(-abs(token - likeliest))


def undisturbed_logprobs(prompt):
    """Each prompt token after the first, with its log-probability."""
    digest, page_ends = 0, {}
    for position, token in enumerate(prompt[1:]):
        digest = page_ends[position // PAGE_TOKENS] = hash((digest, prompt[position]))
        yield token, logit_of(token, next_token(page_ends.values(), 0))


class RunnerWithLogits(Runner):
    """Fake devices write no logits, so these follow from the token that was picked."""

    def logit(self, shape, output, token):
        return logit_of(token, next(device.picks for device in self._devices if device.picks)[output])


def slots_of(page):
    return page.slab.lease.buffer.contents.setdefault(page.offset, {})


class FakeBuffer:
    """Each page or state in it is a dictionary, under its offset."""

    def __init__(self, memory, nbytes, item=None):
        self.memory, self.nbytes, self.item, self.contents = memory, nbytes, item, {}

    def read(self, offset, nbytes):
        assert offset + nbytes <= self.nbytes
        if (found := self.contents.get(offset)) is not None:
            self.memory.mishap("read")
        return (np.empty(0) if found is None else found).view(np.uint8)[:nbytes]

    def write(self, offset, data):
        """Of the scratch, only images' embeddings play a part in the digests. A history keeps each token."""
        if self.item is Item.PENALTIES:
            assert offset + data.size <= self.nbytes
            self.memory.mishap("launch")
            self.contents.update(enumerate(data.view(np.int32).tolist(), offset // 4))
        else:
            self.memory.on_write(offset, data)

    def read_beside_steps(self, offset, out):
        assert offset + out.size <= self.nbytes
        if offset not in self.contents:  # It is not the first piece of a page or state.
            return out
        self.memory.mishap("move")
        return dict(self.contents[offset])

    def write_beside_steps(self, offset, data):
        if isinstance(data, dict):
            self.contents[offset] = data

    def copy_from(self, offset, source, source_offset, nbytes):
        assert offset + nbytes <= self.nbytes and source_offset + nbytes <= source.nbytes
        assert self.memory.turn != "step", "a page moved under a running step"
        if self.memory.turn:
            self.memory.mishap("copy")
        else:
            self.memory.compactions += 1
        self.contents[offset] = dict(source.contents.get(source_offset, {}))

    def free(self):
        assert not self.memory.turn or self.item is Item.EXPERT_CACHE, "memory was freed under a running step"
        self.memory.held_bytes -= self.nbytes
        self.contents = None


class FakeMemory:
    def __init__(self, ledger, mishap):
        """`mishap` is told of each allocation, copy, launch and read, and may raise."""
        self.ledger, self.budget_bytes, self.mishap = ledger, ledger.budget_bytes, mishap
        self.held_bytes = self.taken_by_others_bytes = self.compactions = 0
        self.turn = None

    def on_write(self, offset, data): ...

    def allocate(self, lease):
        assert self.held_bytes + lease.nbytes <= self.budget_bytes, "the device holds more than the budget"
        self.mishap("allocation")
        if self.held_bytes + lease.nbytes > self.budget_bytes - self.taken_by_others_bytes:
            raise MemoryError("taken")
        self.held_bytes += lease.nbytes
        return FakeBuffer(self, lease.nbytes, lease.item)


class FakeDevice(FakeMemory):
    loading_threads = 1

    def __init__(self, model, pool, mishap):
        super().__init__(pool.ledger, mishap)
        self.model, self.pool, self.is_recurrent = model, pool, pool.recurrent_bytes > 0
        self.picks, self.followups = [], 0
        self.penalised = []  # What it has been given for the penalties of each row, if it samples.
        self.embeddings = {}  # By their offset in the scratch. All the devices of a simulation share it.
        self.kinds = [kind for kind, nbytes in pool.shard.page_bytes.items() if nbytes]
        self.workspace_bytes = cache(pool.footprint.workspace_bytes)

    def on_write(self, offset, data):
        for index, key in enumerate(data.view(np.uint64).tolist() if self.model.image_rows else ()):
            self.embeddings[offset + index * self.model.image_rows.row_bytes] = key

    def upload(self, weight, slices, buffer):
        assert weight.offset + weight.nbytes <= buffer.nbytes

    def copy_in(self, buffer, source, offset, nbytes):
        assert buffer.memory is self and offset + nbytes <= buffer.nbytes
        buffer.write(offset, source.read(offset, nbytes))

    def wait(self): ...

    def leave_running(self): ...

    def read_later(self, buffer, offset, nbytes):
        data = buffer.read(offset, nbytes)
        return lambda: data

    def run(self, program, bindings, batch):
        assert program.scratch_bytes + self.workspace_bytes(program) <= bindings.scratch.nbytes
        assert len(batch.rows) <= program.shape.rows and len(batch.sampling_rows) <= program.shape.outputs
        if batch.penalties and any(isinstance(op, Sample) for op in program.ops):
            self.penalised = [self._penalised(batch, draw) for draw in batch.sampling_rows if draw.penalties >= 0]
        if program.resumes:
            return
        needed = (index for index, group in self.pool.shard.weight_groups.items() if not group.role.is_draft)
        assert all(index in bindings.weights for index in needed) and not self.pool.unloaded, "the target is parked"
        if self.model.reads_whole:
            is_whole = len(batch.runs) == len(batch.sampling_rows) and not any(r.computed_tokens for r in batch.runs)
            assert is_whole, "an encoder read only a part of an input"
        self.mishap("launch")
        is_followup = isinstance(program.ops[0], StoreKV | Convolve)
        if not is_followup:
            self.tape, self.inputs = {}, [row.token for row in batch.rows]
            for index, row in enumerate(batch.rows if self.model.image_rows else ()):
                if row.image_row >= 0:
                    offset = program.offsets[self.model.image_rows] + index * self.model.image_rows.row_bytes
                    self.inputs[index] = self.embeddings.get(offset)
        if self.kinds:
            for run in batch.runs:
                self._store(batch, run, is_followup)
        self.followups += is_followup
        if not is_followup and self.pool.pages.page_bytes:
            self.picks = [self._pick(batch, draw, program.shape.purpose) for draw in batch.sampling_rows]
            if self.model.pooling:  # Each vector is filled with the token that would have been picked.
                pooled = self.model.pooled
                for output, token in enumerate(self.picks):
                    offset = program.offsets[pooled] + output * pooled.row_bytes
                    bindings.scratch.contents[offset] = np.full(pooled.width, token, np.float32)
            elif self.picks:
                picks = np.array([(token, 0) for token in self.picks], self.model.sampled_tokens.format.value)
                bindings.scratch.contents[program.offsets[self.model.sampled_tokens]] = picks

    def _store(self, batch, run, is_followup):
        tape, first_page, rows = (
            self.tape,
            batch.rows[run.first_row].first_page,
            batch.rows[run.first_row :][: run.rows],
        )
        state = run.recurrent.buffer.contents.setdefault(0, {}) if self.is_recurrent else {}
        before = (
            state.get(0)
            if self.is_recurrent and run.computed_tokens
            else _digest(batch, self.kinds[0], first_page, run.computed_tokens - 1)
        )
        for index, row in enumerate(() if is_followup else rows, run.first_row):
            tape[index] = hash((tape.get(row.parent, before), self.inputs[index]))
        for kind in self.kinds:
            page, slots = None, {}
            for index, row in enumerate(rows, run.first_row):
                if row.slot // kind.page_tokens != page:
                    slots = slots_of(batch.page(kind.table, first_page + (page := row.slot // kind.page_tokens)))
                slots[row.slot % kind.page_tokens] = tape[index]
        for kind in self.kinds[1:]:
            oldest = max(run.computed_tokens - kind.window_tokens, 0)
            sinks = range(0, min(kind.sink_pages * PAGE_TOKENS, run.computed_tokens), PAGE_TOKENS)
            for slot in (*sinks, *range(oldest, rows[-1].slot, PAGE_TOKENS), run.computed_tokens - 1):
                seen, true = (_digest(batch, each, first_page, slot) for each in (kind, self.kinds[0]))
                assert seen == true, "a window lost a token"
        if run.advances:
            state[0] = tape[batch.visited(run)[-1]]

    def _penalised(self, batch, draw):
        """The row's seed, and the length, the output and the last 64 tokens of its sequence, as a kernel finds them."""
        how = batch.penalties[draw.penalties]
        if how.history:
            assert how.history.buffer.memory.ledger.device == self.ledger.device, "a history is on the wrong device"
        stored = [how.history.buffer.contents.get(index) for index in range(how.stored_count)]
        output = [*stored, *how.recent[len(how.recent) - how.unstored_count :]]
        return draw.seed, how.known_tokens, tuple(output), tuple(how.recent[-64:])

    def _pick(self, batch, draw, purpose):
        row = batch.rows[draw.row]
        line = path_to(draw.row, [each.parent for each in batch.rows]) if purpose is Purpose.VERIFY else []
        slots = {batch.rows[each].position: batch.rows[each].slot for each in line}
        page_ends = [*range(PAGE_TOKENS - 1, row.position, PAGE_TOKENS), row.position]
        digests = [_digest(batch, self.kinds[0], row.first_page, slots.get(each, each)) for each in page_ends]
        return next_token(digests, draw.seed)


def _digest(batch, kind, first_page, slot):
    if slot < 0:
        return 0
    return slots_of(batch.page(kind.table, first_page + slot // kind.page_tokens)).get(slot % kind.page_tokens)

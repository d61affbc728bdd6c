"""Runs programs on one CUDA card."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from engine.backends import records
from engine.backends.batch import Batch
from engine.backends.cpu import abi
from engine.backends.cpu.cores import usable_cores
from engine.backends.cuda.buffers import STAGING_BYTES, CardBuffer, Staging
from engine.backends.cuda.check.checker import Checker
from engine.backends.cuda.driver import Card, Handle
from engine.backends.cuda.footprint import CudaFootprint
from engine.backends.cuda.graphs import Graphs, StepGraphs
from engine.backends.cuda.inputs import STEP, Inputs
from engine.backends.cuda.launch import Launch
from engine.backends.cuda.launches import launches_of
from engine.backends.cuda.module import OPTIONS, Module
from engine.backends.cuda.peers import Peers
from engine.backends.cuda.results import RESULT_BYTES, Results
from engine.backends.cuda.tiles import MEASURED_ROWS, Choices, Task
from engine.backends.cuda.tuning import Sample, Tuner, tuned_tasks, usable_launches
from engine.backends.device import Bindings
from engine.errors import StateSpoiled
from engine.memory.host import Capacity, HostBuffer
from engine.memory.ledger import Buffer, Lease, Ledger
from engine.programs.operands import PANEL_ROWS, Matrix, Weight
from engine.programs.program import Program, Shape
from engine.units import round_up

OP = np.dtype(records.Op)
MAX_LOADING_THREADS = 8  # Each thread has two pinned buffers and one for reading the file, and no ledger counts them.


class _SpoilingState:
    """Raises a MemoryError as StateSpoiled, where some of a program's kernels may have run."""

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MemoryError):
            raise StateSpoiled(*error.args) from error


_spoiling_state = _SpoilingState()


class CudaDevice:
    """The Device for one CUDA card. It compiles kernels, captures each program as a CUDA graph, and replays it."""

    footprint = CudaFootprint()

    def __init__(self, ordinal: int = 0, *, graphs: bool = True, threads: int | None = None) -> None:
        self.card = Card(ordinal)
        self.description = f"cuda:{ordinal} ({self.card.name})"
        self.loading_threads = min(threads or usable_cores(), MAX_LOADING_THREADS)
        self._staging, self._inputs = Staging(self.card, self.loading_threads), Inputs(self.card)
        self._peers, self._results = Peers(self.card), Results(self.card)
        self._is_abandoned = False
        self.choices = Choices(compute_capability=self.card.compute_capability)
        self.tuner = Tuner(self.card, self.choices)
        self.checker = Checker(self)
        self._library = abi.load_library()
        self._uses_graphs = graphs
        self._kernels = cache(self._compile)
        self._graphs, self._step_graphs = Graphs(), StepGraphs()

    @property
    def numerics(self) -> str:
        return f"{self.card.name} sm_{self.card.compute_capability} {self.card.versions()}"

    def warm_up(self, programs: Iterable[Program]) -> None:
        """Compile the kernels of these programs and launch each once with no rows.

        The driver loads a kernel's code on first use, so this makes it take that memory now. Kernels that the tuner may
        choose are included, and those that have failed on this card before are skipped.
        """
        empty_step = self.card.pin(STEP.size)
        empty_step.bytes[:] = 0
        idle = records.absent()
        idle.head_dim = idle.kv_heads = 1  # Attention divides by these fields before it finds that there are no rows.
        launches = usable_launches(list(programs), self.choices)
        for launch in {(each.module, each.kernel): each for each in launches}.values():
            if not self.checker.has_failed_before(launch):
                self._run_alone(launch._replace(grid=(1,), ops=(idle,) * len(launch.ops)), empty_step.address)
        self.card.free(empty_step.address)

    def check_kernels(self, programs: Iterable[Program], ledger: Ledger) -> None:
        self.checker.check(programs, ledger)
        self.close()  # Drop the captured graphs, which may contain a kernel that has now been rejected.

    def run_unchecked(self, launch: Launch, bindings: Bindings, batch: Batch) -> None:
        """Send the batch, run one launch and wait for it, even if its kernel has not been checked.

        A crash is recorded on disk as that kernel's failure. Only the start-up check calls this.
        """
        assert bindings.inputs is not None
        self._inputs.send(bindings, batch)
        self._run_alone(launch, bindings.inputs.address)

    def tune(self, programs: Callable[[Shape], Sequence[Program]], lend: Callable[[Shape], Bindings | None]) -> None:
        """Choose the fastest kernel for each large matmul, from the choices saved on disk or by timing, and save it.

        `programs` gives the programs at a shape, and `lend` leases scratch for it or returns None. Timing runs only the
        matmuls and the operations fused with them, on whatever the scratch holds, and touches no sequence's state. If
        time or memory runs out, the remaining matmuls keep their default kernels.
        """
        with suppress(MemoryError):  # If another process has taken the memory, the default tiles will do.
            unknown = []
            for shape in (Shape(rows, 0) for rows in MEASURED_ROWS):
                tasks = tuned_tasks(programs(shape), self.choices)
                unknown.append((shape, {task: each for task, each in tasks.items() if not self.tuner.recall(task)}))
            for shape, tasks in unknown:
                if tasks and self.tuner.has_time and (bindings := lend(shape)):
                    self._measure(shape, tasks, bindings)
        self.tuner.remember()

    def capacity(self) -> Capacity:
        return self.card.capacity()

    def allocate(self, lease: Lease) -> Buffer:
        return CardBuffer(self._staging, lease)

    def upload(self, weight: Weight, slices: Iterable[NDArray[np.uint8]], buffer: Buffer) -> None:
        offset = weight.offset
        for rows in slices:
            if self._is_abandoned:
                raise InterruptedError
            if not isinstance(weight, Matrix):
                buffer.write(offset, rows.ravel())
                continue
            nbytes = round_up(len(rows), PANEL_ROWS) * rows.shape[1]
            interleave = partial(self._interleave, weight, np.ascontiguousarray(rows))
            if nbytes <= STAGING_BYTES:  # Interleave straight into pinned memory, with the GIL released.
                self._staging.send(buffer.address + offset, nbytes, interleave)
            else:  # Only a single panel of very wide float weights can exceed a staging buffer.
                interleave((panels := np.empty(nbytes, np.uint8)).data)
                buffer.write(offset, panels)
            offset += nbytes

    def copy_in(self, buffer: Buffer, source: Buffer, offset: int, nbytes: int) -> None:
        if isinstance(source, HostBuffer) and nbytes <= STAGING_BYTES:
            self._staging.send(buffer.address + offset, nbytes, partial(source.read_into, offset))
        elif not self._peers.copy(buffer, source, offset, nbytes):
            buffer.write(offset, source.read(offset, nbytes))

    def pin(self, buffer: Buffer) -> bool:
        assert isinstance(buffer, HostBuffer)
        if not buffer.unpin and self.card.register(buffer.address, buffer.bytes.size):
            buffer.unpin = partial(self.card.unregister, buffer.address)
        return buffer.unpin is not None

    def unpin(self, buffer: Buffer) -> None:
        assert isinstance(buffer, HostBuffer)
        if buffer.unpin:
            buffer.unpin()
            buffer.unpin = None

    def fetch(self, buffer: Buffer, offset: int, source: Buffer, source_offset: int, nbytes: int) -> Callable[[], None]:
        assert isinstance(source, HostBuffer)
        if not source.unpin:
            buffer.write(offset, source.bytes[source_offset : source_offset + nbytes])
            return self.card.wait
        return partial(self.card.wait, self.card.fetch(buffer.address + offset, source.address + source_offset, nbytes))

    def run(self, program: Program, bindings: Bindings, batch: Batch) -> None:
        assert len(batch.rows) <= program.shape.rows and len(batch.sampling_rows) <= program.shape.outputs
        assert bindings.inputs is not None
        step_address = bindings.inputs.address
        if not program.resumes:
            self._step_graphs = self._graphs.step_graphs((program, step_address))
        if self._uses_graphs and program not in self._step_graphs.graphs:
            self.wait()  # A graph that is still running may be the one to be trimmed.
            self._step_graphs.graphs[program] = self._capture(launches_of(program, self.choices), step_address)
            self._graphs.trim()
        if not program.resumes:
            self._inputs.send(bindings, batch)
        with _spoiling_state:
            if self._uses_graphs:
                self.card.replay(self._step_graphs.graphs[program])
            else:
                self._launch_all(launches_of(program, self.choices), step_address)

    def wait(self) -> None:
        with _spoiling_state:
            self.card.wait()

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], memoryview]:
        if nbytes > RESULT_BYTES:
            self.wait()
            data = buffer.read(offset, nbytes).data
            return lambda: data
        with _spoiling_state:
            queued = self._results.queue(buffer.address + offset, nbytes)

        def result() -> memoryview:
            with _spoiling_state:
                return queued()

        return result

    def leave_running(self) -> None:
        with _spoiling_state:
            self._staging.last_write = self.card.leave_running()

    def abandon(self) -> None:
        """Make the current upload, and every later one, raise InterruptedError at its next slice. This is permanent.

        `run` is not affected: a running graph cannot be stopped, but it does not run for long.
        """
        self._is_abandoned = True

    def close(self) -> None:
        if not self.card.is_lost:  # Freeing graphs on a failed card would only print errors, as in Card.free.
            self._graphs.clear()
            self._step_graphs = StepGraphs()

    def _interleave(self, matrix: Matrix, rows: NDArray[np.uint8], to: memoryview) -> None:
        target = np.frombuffer(to, np.uint8)
        if len(rows) % PANEL_ROWS:
            target[-PANEL_ROWS * rows.shape[1] :] = 0
        self._library.interleave(matrix.type.gguf_id, rows.ctypes.data, target.ctypes.data, len(rows), matrix.columns)

    def _compile(self, module: Module) -> dict[str, Handle]:
        return self.card.compile(module.source, OPTIONS, module.kernels)

    def _measure(self, shape: Shape, tasks: Mapping[Task, Sample], bindings: Bindings) -> None:
        assert bindings.inputs is not None
        batch = Batch()
        # Without advancing state, a fused convolution needs no history.
        batch.add_sequence([], 0, [0] * shape.rows, advances=False)
        self._inputs.send(bindings, batch)
        for task, launches in tasks.items():
            if self.tuner.has_time:
                self.tuner.measure(task, launches, partial(self._capture, step_address=bindings.inputs.address))

    def _capture(self, launches: Sequence[Launch], step_address: int) -> Handle:
        """Compile these launches and capture them as a CUDA graph, without running it.

        The graph's only address is `step_address`, where each step's batch and lease addresses are copied, so it stays
        valid when weights, pages or scratch move. Raises AssertionError for a kernel that the start-up check has not
        passed.
        """
        for launch in launches:
            self._kernels(launch.module)  # Compile first, because no module may be loaded during a capture.
        return self.card.capture(partial(self._launch_all, launches, step_address))

    def _run_alone(self, launch: Launch, step_address: int) -> None:
        with self.checker.recording_crashes(launch):
            self._launch(launch, step_address)
            self.card.wait()

    def _launch_all(self, launches: Sequence[Launch], step_address: int) -> None:
        self.checker.require_checked(launches)
        for launch in launches:
            self._launch(launch, step_address)

    def _launch(self, launch: Launch, step_address: int) -> None:
        kernel, shared_bytes = self._kernels(launch.module)[launch.kernel], launch.module.kernels[launch.kernel]
        by_value = (np.frombuffer(bytes(op), OP) for op in launch.ops)  # CuPy passes an array of one element by value.
        self.card.launch(kernel, launch.grid, launch.threads, (*by_value, np.uint64(step_address)), shared_bytes)

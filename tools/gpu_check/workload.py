"""A short run of every kernel, for compute-sanitizer to watch. Launches are eager, so a report names its own kernel."""

import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

from engine.backends.batch import Batch, Bias, Penalties, SamplingRow
from engine.backends.cuda.catalogue import (
    ATTENTION_SAMPLES,
    DEEPSEEK_MODULES,
    MIXTURE_SAMPLES,
    SHARED_MODULES,
    CacheSample,
    modules_of,
    pipelined_modules,
)
from engine.backends.cuda.kv_modules import PADDED_HEAD_DIMS
from engine.backends.cuda.launches import launches_of
from engine.files.blocks import BLOCK_TYPES, F32, Q4_K
from engine.memory.pages import Window
from engine.models.drafts.dflash2 import Selector
from engine.models.layers import Linear
from engine.programs import ops
from engine.programs.activations import Ungated
from engine.programs.builder import Builder
from engine.programs.dflash_ops import ConvolveBlock, MapTokens
from engine.programs.kv_config import EXACT
from engine.programs.operands import Extent, Rows, Stack
from engine.programs.ops import scratch_of
from engine.programs.program import Purpose, Shape
from engine.protocol.constraint import mask_of
from engine.speculation.model_proposer import output_rows_only
from testkit.attention import Layer
from testkit.devices import cuda_device
from testkit.models.deepseek import write_deepseek
from testkit.models.qwen import write_qwen
from testkit.tiles import tiled_as
from testkit.workbench import Bench, Weights, chain, run_on
from tools.gpu_check import REHEARSING
from tools.gpu_check.models import llama
from tools.gpu_check.rig import Rig

TYPES = [Q4_K] if REHEARSING else BLOCK_TYPES
MIXTURES = () if REHEARSING else MIXTURE_SAMPLES
HEAD_DIMS = PADDED_HEAD_DIMS[:1] if REHEARSING else PADDED_HEAD_DIMS
LOSSY = [] if REHEARSING else [sample for sample in ATTENTION_SAMPLES if sample.kv_config != EXACT]
DEEPSEEK_DIMS = () if REHEARSING else ((64, 128), (512, 64))  # Of the heads, and of the indexer's keys.
PRODUCT_ROWS = (1, 2, 7, 13, 29, 67)  # One for each kernel.


def run_products(device, wide, thin=()):
    """With every tile: a norm between two products, and then SwiGLU, or if types are mixed, one launch for them all."""
    weights, step = Weights(), Builder()
    x = step.matmul(weights.matrix(wide[0], 1024 if thin else 256, 256), step.embed(weights.matrix(wide[0], 45, 256)))
    normed = step.norm(x, weights.vector(weights.normal(x.width)), 1e-5)
    types = wide * 2 if len((*wide, *thin)) == 1 else wide
    results = [step.matmul(weights.matrix(each, 133, x.width), normed) for each in types]
    results += [step.matmul(weights.matrix(each, 9, x.width), normed) for each in thin]
    if len({*wide, *thin}) == 1 and not thin:
        step.swiglu(*results)
    temporaries = {rows for op in step.ops[:-1] for rows in scratch_of(op)}
    for rows, index in product(PRODUCT_ROWS, range(4)):
        with tiled_as(device, index):
            run_on(device, weights, step.ops, {}, chain([44] * rows), temporaries)


def run_plain_float_products(device, block_type):
    """Wide, with columns that are not whole groups, and thin."""
    for columns, rows in product((47, 1100), (1, 11)):
        weights, x, step = Weights(), Rows(Extent.ROWS, columns), Builder()
        step.matmul(weights.matrix(block_type, 45, columns), x)
        run_on(device, weights, step.ops, {x: weights.normal(rows, columns)}, chain([0] * rows))


def run_masked_product(device, block_type):
    """The middle panel is skipped."""
    weights, x, step, batch = Weights(), Rows(Extent.OUTPUTS, 256), Builder(), chain([0] * 3)
    step.scale(x)
    step.masked_matmul(weights.matrix(block_type, 77, x.width), x)
    batch.sampling_rows = [each._replace(mask=0) for each in output_rows_only(range(3))]
    batch.masks = [mask_of([*range(20), 76], 77)]
    run_on(device, weights, step.ops, {x: weights.normal(3, x.width)}, batch)


def run_experts(device, block_type):
    weights, step, (x, scores, out) = Weights(), Builder(), (Rows(Extent.ROWS, width) for width in (512, 3, 32))
    stack, choices = Stack(weights.matrix(block_type, 3 * 32, x.width), 3, 32), step.route(scores, 2)
    sorted_x, plan = step.dispatch(step.input_for(stack.matrix, x), choices, stack.count)
    step.mix(step.expert_product(stack, sorted_x, plan), choices, plan, out)
    for rows in (1, 29):
        inputs = {each: weights.normal(rows, each.width) for each in (x, scores, out)}
        run_on(device, weights, step.ops, inputs, chain([0] * rows))


def run_hybrid(device):
    """With experts. Many rows, a few, two streams, and a tree of which one line is kept."""
    with tempfile.TemporaryDirectory() as folder:
        path = write_qwen(Path(folder, "hybrid.gguf"), "qwen35moe", weight_type="Q4_K", layers=2, value_heads=2)
        with Rig(path, device) as rig:
            rig.step(("one", range(19)), ("other", range(2)))
            rig.step(("other", range(5)))
            rig.step(("unsplit", range(65)))
            rig.step(("one", [1]), ("other", [2]))
            [held], trial = rig.holdings["one"], Batch()
            trial.add_sequence(
                held.pages, 20, range(5), [-1, 0, 1, 0, 3], held.recurrent, advances=False, windows=held.windows
            )
            trial.sampling_rows, shape = output_rows_only(range(5)), Shape.holding(5, 5, Purpose.VERIFY)
            rig.pool.lease_scratch(shape)
            rig.runner.allocate()
            rig.runner.run(shape, [trial])
            rig.runner.run(shape, [trial.with_accepted([[0, 3, 4]], range(5))], followup=True)


def run_elementwise(device):
    weights, step, x = Weights(), Builder(), Rows(Extent.ROWS, 77)
    picked = step.gather(step.norm_groups(x, None, 1e-5, 11), weights.vector(range(0, 72, 2)))
    normed = step.norm(step.norm_groups(picked, None, 1e-5, picked.width), weights.vector([1] * picked.width), 1e-5)
    step.soft_cap(step.scale(normed, 2), 3)
    run_on(device, weights, step.ops, {x: weights.normal(3, x.width)}, chain([0] * 3))


def run_encoder_steps(device):
    """What only the encoders of text and images need. The second row is an image's."""
    weights, step, (x, images), batch = Weights(), Builder(), (Rows(Extent.ROWS, 77) for _ in range(2)), chain([0] * 3)
    batch.rows[1] = batch.rows[1]._replace(image_row=0)
    step.record(ops.InsertImages(images, x))
    step.record(ops.LayerNorm(x, *(weights.vector(weights.normal(x.width)) for _ in range(2)), 1e-5, x))
    for function in Ungated:
        step.record(ops.Activate(function, x))
    step.record(ops.Clamp(x, -1, 1, x))
    run_on(device, weights, step.ops, {each: weights.normal(3, x.width) for each in (x, images)}, batch)


def run_deepseek(device, head_dim, index_dim):
    """Prefill past a group of 128, and then a step with few enough rows to split attention and the indexer."""
    sizes = {"head_dim": head_dim, "index_dim": index_dim, "heads": 2, "output_groups": 2, "index_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        path = write_deepseek(Path(folder) / "deepseek.gguf", weight_type="Q8_0", layers=2, ratios=(4, 128), **sizes)
        with Rig(path, device) as rig:
            rig.step(("", range(130)))
            rig.step(("", range(3)))


def run_rank(device):
    step, logits, batch = Builder(), Rows(Extent.OUTPUTS, 3000), chain([0, 0])
    step.top_k(logits, 8)
    batch.sampling_rows = output_rows_only(range(2))
    run_on(device, None, step.ops, {logits: Weights().normal(2, logits.width)}, batch)


def run_dflash(device):
    """DFlash 2's convolution, and its selector over a reduced vocabulary."""
    weights, step, batch = Weights(), Builder(), chain([0, 1, 2])
    x, deltas = Rows(Extent.ROWS, 96), Rows(Extent.ROWS, 24)
    base, tables = weights.vector(weights.normal(4 * x.width)), [weights.matrix(Q4_K, 45, 256) for _ in range(2)]
    state = step.select_outputs(step.record(ConvolveBlock(x, deltas, base, 1, 2, 16, False, replace(x))))
    ranked = step.top_k(state, 16)
    mapped = step.record(MapTokens(ranked, weights.vector([token % 45 for token in range(x.width)]), replace(ranked)))
    Selector(16, Linear(weights.matrix(F32, 256, x.width)), *tables)(step, state, mapped)
    batch.sampling_rows = output_rows_only([1, 2])
    run_on(device, weights, step.ops, {each: weights.normal(3, each.width) for each in (x, deltas)}, batch)


def run_hadamard(device):
    """The smallest and largest blocks, with a quantised result."""
    for block_width in (32, 1024):
        weights, step, x = Weights(), Builder(), Rows(Extent.ROWS, 2048)
        rotated = step.hadamard(x, weights.vector(weights.normal(x.width)), block_width)
        step.matmul(weights.matrix(Q4_K, 32, x.width), rotated)
        run_on(device, weights, step.ops, {x: weights.normal(3, x.width)}, chain([0] * 3))


def run_long_sample(device):
    """With floors within the sampler's shortlist, and below it, and with penalties on a draft token."""
    step, logits, batch = Builder(), Rows(Extent.OUTPUTS, 9000), chain([0, 0])
    step.sample(logits)
    batch.sampling_rows = [
        SamplingRow(0, row, 1, top_k, 0.9, 0, 0, 0, wants_logprob=True, penalties=row - 1)
        for row, top_k in enumerate((40, 0))
    ]
    with Bench(device) as bench:
        batch.penalties = [Penalties(1.1, 0.5, 0.2, 1, [8999, 0, 5], 2, 1500, bench.history(range(1500)))]
        bench.run(step.ops, {logits: Weights().normal(2, logits.width)}, batch)


def run_model(device, head_dim):
    """Prefill, decode over a split context, a tree, and sampling with every filter."""
    width = max(head_dim, 256)
    sizes = {"layers": 1, "width": width, "heads": width // head_dim, "kv_heads": 1, "ffn": 256, "vocabulary": 100}
    with Rig(llama(f"heads-of-{head_dim}", **sizes, finer=Q4_K).path(), device) as rig:
        streams = rig.streams(2, 320)
        rig.run(rig.batch(streams[:1], 0, 131, outputs=0))
        batch = rig.batch(streams, 300, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, bias_count=1)
        batch.biases.append(Bias(3, -0.5))
        batch.sampling_rows[1], batch.masks = batch.sampling_rows[1]._replace(mask=0), [mask_of(range(0, 100, 3), 100)]
        rig.run(batch)
        rig.step(("tree", range(62)))
        rig.step(("tree", range(5), [-1, 0, 0, 1, 2]))


def run_lossy_attention(device, head_dim, kv_config, page_tokens):
    """Prefill, and then a tree that crosses the end of a page. With a tail, both read some pages quantised."""
    layer, context = Layer(2, 1, head_dim, kv_config, page_tokens=page_tokens), 382 if kv_config.tail_tokens else 190
    parents = None if kv_config.sees_ahead else [-1, 0, 0, 1, 2]
    layer.run(device, [("a", range(context))], [("a", range(5), parents), ("b", [0])])


def run_turn_and_store(device, head_dim, kv_config, page_tokens=0):
    """Twice, and the second time with a norm of the values."""
    weights, kv, step = Weights(), Layer(1, 1, head_dim, kv_config, page_tokens=page_tokens).kv, Builder()
    angles, keys, values = (Rows(Extent.ROWS, head_dim) for _ in range(3))
    step.store_kv(step.norm_rope(keys, None, 0, angles, head_dim, head_dim), values, kv)
    normed = step.norm_groups(keys, None, 1e-5, head_dim)
    queries = step.norm_rope(values, None, 0, angles, head_dim, head_dim)
    step.store_kv(step.norm_rope(keys, None, 0, angles, head_dim, head_dim), normed, kv)
    step.attend(queries, kv, 1)
    with Bench(device) as bench:
        batch, windows = Batch(), kv.tail and {kv.tail.kind: Window(bench.pages(kv.tail, 3))}
        batch.add_sequence(bench.pages(kv, 3), 0, [0] * 3, windows=windows)
        bench.run(step.ops, {each: weights.normal(3, head_dim) for each in (angles, keys, values)}, batch)


def main():
    device, launched = cuda_device(graphs=False), set()
    run = device.run

    def run_and_note(program, bindings, batch):
        launched.update((launch.module, launch.kernel) for launch in launches_of(program, device.choices))
        run(program, bindings, batch)

    device.run = run_and_note
    for block_type in TYPES:
        run_products(device, (block_type,))
        run_masked_product(device, block_type)
        run_experts(device, block_type)
        if block_type.is_float:
            run_plain_float_products(device, block_type)
    for wide, thin in MIXTURES:
        run_products(device, wide, thin)
    for head_dim in HEAD_DIMS:
        run_model(device, head_dim)
    for sample in LOSSY:
        run_lossy_attention(device, *sample)
    # Only smaller heads reach turn_heads, and a store's module does not depend on their size.
    for head_dim, *cache in ((HEAD_DIMS[0], EXACT), *(each for each in LOSSY if not each.kv_config.is_kvarn)):
        run_turn_and_store(device, min(head_dim, 256), *cache)
    run_elementwise(device)
    run_encoder_steps(device)
    run_hybrid(device)
    for dims in DEEPSEEK_DIMS:
        run_deepseek(device, *dims)
    run_rank(device)
    run_dflash(device)
    run_hadamard(device)
    run_long_sample(device)
    by_type = [module for block_type in TYPES for module in modules_of(block_type)]
    by_type += [module for mixture in MIXTURES for module in pipelined_modules(*mixture)]
    samples = [*(CacheSample(head_dim, EXACT) for head_dim in HEAD_DIMS), *LOSSY]
    attention = [module for sample in samples for module in sample.modules]
    modules = [*SHARED_MODULES, *attention, *by_type, *(DEEPSEEK_MODULES if DEEPSEEK_DIMS else ())]
    if missed := [kernel for module in modules for kernel in module.kernels if (module, kernel) not in launched]:
        return f"the workload never launches {', '.join(missed)}"
    print(f"{len(launched)} kernels launched")
    return 0


if __name__ == "__main__":
    sys.exit(main())

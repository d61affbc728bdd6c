"""Opens the disk cache for a loaded model, under a digest of all that decides the bits of its cached state."""

import hashlib
import platform
from dataclasses import fields
from pathlib import Path
from typing import cast

import numpy as np
import structlog

from engine.backends.cpu.device import matches_cards
from engine.files.open_file import OpenFile
from engine.loading.startup import Prepared
from engine.models.layout import Role, WeightGroup
from engine.prefixes.folder import CacheFolder
from engine.programs.operands import Matrix
from engine.settings import EngineSettings

log = structlog.get_logger()

# Any other setting is taken to change the bits, so that forgetting a new one here costs a prefill and no more. Those
# that name a file, or that only lead to a placement, count through the file's contents and the placement itself.
HARMLESS_SETTINGS = frozenset({
    "model", "convert_to", "draft", "device", "target_gpu", "main_gpu", "split_mode", "tensor_split", "override_tensor",
    "draft_device", "draft_gpu", "memory", "max_ctx", "fit_ctx", "n_gpu_layers", "n_cpu_moe", "cpu_moe", "threads",
    "ubatch_size", "budget", "no_draft", "no_lookup", "draft_residency", "prefill_drafter", "prefill_compression",
    "prefill_threshold", "prefill_keep_ratio", "no_prefix_cache", "cache_ram", "cache_dir", "cache_disk",
    "sleep_idle_seconds", "chat_template_file", "chat_template_kwargs", "reasoning_budget", "raw_reasoning",
    "max_running", "max_queue", "request_memory", "queue_timeout", "chat_template", "reasoning", "reasoning_effort",
    "no_op_offload", "no_expert_cache", "alias", "models_dir",
    "mmproj", "no_mmproj", "image_min_tokens", "image_max_tokens",
})  # fmt: skip


def open_disk_cache(prepared: Prepared, folders: dict[Path, CacheFolder]) -> None:
    """Give the prefix cache its tier on the disk, if `--cache-dir` asks for one. The weights must have been loaded.

    A folder that cannot be used is only a warning, and is tried again at each use. `folders` has those that
    other models have opened, which this one shares.
    """
    settings = prepared.settings
    if settings.cache_dir is None or settings.no_prefix_cache:
        if settings.cache_dir or settings.cache_disk != EngineSettings.cache_disk:
            why = "the prefix cache is off" if settings.cache_dir else "there is no --cache-dir"
            log.warning("notice", message=f"nothing will be cached on disk: {why}")
        return
    path = Path(settings.cache_dir).absolute()
    folder = folders.setdefault(path, CacheFolder(path, settings.cache_disk))
    prepared.assembly.cache.use_disk(folder, identity(prepared))
    try:
        folder.claim()
    except OSError as error:
        log.warning("notice", message=f"conversations cannot be saved in {folder.path}: {error.strerror}")


def identity(prepared: Prepared) -> bytes:
    """Return a digest of the models' contents, the settings, the state's layout, the placement and the code."""
    assembly, model = prepared.assembly, prepared.assembly.model
    files = [
        model.file,
        *([model.draft.layout.file] if model.draft else []),
        *([model.encoder.file] if model.encoder else []),
    ]
    names = [each.name for each in fields(EngineSettings) if each.name not in HARMLESS_SETTINGS]
    sites = []
    for pool, device in zip(assembly.pools, prepared.devices, strict=True):
        shard = pool.shard
        groups = [index for index, group in shard.weight_groups.items() if not _is_the_same_anywhere(group)]
        if groups or shard.states:
            # The repr of a layer's state has its whole KV configuration, its kind of page and its place in that page.
            sites.append((device.numerics, groups, shard.states, shard.page_bytes, shard.recurrent_bytes))
    facts = (
        [cast(OpenFile, part).fingerprint() for file in files for part in file.files],
        model.draft and model.draft.kind,
        {name: getattr(prepared.settings, name) for name in names},
        sites,
        # The host works out some tables, such as rope's, with NumPy and the C library.
        (np.__version__, platform.machine(), platform.libc_ver()),
        _code_digest(),
    )
    return hashlib.sha256(ascii(facts).encode()).digest()


def _is_the_same_anywhere(group: WeightGroup) -> bool:
    """Whether a group gives the same bits on a card and on the host beside it, as quantised experts do."""
    is_quantised = not any(isinstance(each, Matrix) and each.type.is_float for each in group.weights)
    return group.role is Role.EXPERTS and is_quantised and matches_cards()


def _code_digest() -> bytes:
    """Return a digest of the engine's source and compiled kernels, which a version number would not keep up with."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh", ".so", ".dylib"):
            digest.update(path.read_bytes())
    return digest.digest()

"""Chooses which files of a Hugging Face repository to use, and downloads them."""

import fcntl
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from engine.files import cache
from engine.files.cache import require_space
from engine.files.companions import Kind, kinds_of
from engine.files.convert import check_settings, checkpoint, convert_again, convert_once, target_type
from engine.files.convert.vision import PROCESSOR_FILES, convert_projector, has_encoder
from engine.files.defects import Defect
from engine.files.drafts.checkpoints import is_block_draft
from engine.files.model_file import Check, ModelFile
from engine.files.open_file import OpenFile, Readable
from engine.files.progress import announce, progress_bar, warn
from engine.files.split import part_names
from engine.units import format_bytes

# A plain download streams through one small buffer, whereas the Xet client's buffers are outside any memory budget.
os.environ.setdefault("HF_HUB_DISABLE_XET", "1")

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from engine.files.remote_file import RangeUnavailable, RemoteFile

LISTING_TIMEOUT_S = 15
DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")


@dataclass(frozen=True)
class Repository:
    """A Hugging Face repository's file names and sizes at one commit, which all its downloads are taken from."""

    name: str
    commit: str
    file_bytes: Mapping[str, int]
    unreachable: str | None = None  # If set, why the hub could not be reached. Only downloaded files are then listed.

    @property
    def folder(self) -> Path:
        """The folder in the Hugging Face cache that holds this commit's files."""
        return snapshots_of(self.name) / self.commit

    def check_header(self, parts: Sequence[str], check: Check) -> None:
        """Pass a GGUF model that is not wholly downloaded to `check`, fetching only the bytes that are read.

        If the hub gives no sizes or ranges, nothing is checked. A download then says what is wrong, if anything is.
        """
        if all((self.folder / part).exists() for part in parts) or not all(map(self.file_bytes.get, parts)):
            return
        paths = [Path(f"hf:{self.name}", part) for part in parts]
        with suppress(RangeUnavailable):
            check(ModelFile(paths[0], {path: self._open(part, path) for part, path in zip(parts, paths, strict=True)}))

    def _open(self, file: str, path: Path) -> Readable:
        if (self.folder / file).exists():
            return OpenFile(self.folder / file)
        return RemoteFile(path, hf_hub_url(self.name, file, revision=self.commit), self.file_bytes[file])

    def download(self, files: Iterable[str]) -> None:
        """Download the named files that the Hugging Face cache lacks, after checking that the disk has room.

        Before a download, the partial files that killed processes left for this repository are deleted.
        """
        missing = [file for file in files if not (self.folder / file).exists()]
        if not missing:
            return
        _drop_killed_downloads(snapshots_of(self.name).parent)
        total_bytes = sum(self.file_bytes.get(file, 0) for file in missing)
        require_space(self.folder, total_bytes, "HF_HOME")
        size = f" ({format_bytes(total_bytes)})" if total_bytes else ""  # Some mirrors give no sizes.
        announce(f"Downloading {', '.join(missing)} from {self.name}{size}")
        with progress_bar(total_bytes, "Downloading") as advance:
            for file in missing:
                try:
                    hf_hub_download(self.name, file, revision=self.commit, tqdm_class=_reporting_to(advance))
                except Exception as error:
                    raise Defect(f"cannot download {file}: {_explain(error)}") from error


def _reporting_to(advance: Callable[[int], None]) -> type[tqdm]:
    """Return a class of progress bar for the hub's client, which draws nothing and passes on each count of bytes."""

    class Hidden(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> None:
            advance(n)

    return Hidden


def open_repository(name: str) -> Repository:
    """List a repository's files from the hub or, if that fails, from its latest downloaded snapshot."""
    try:
        info = HfApi().model_info(name, files_metadata=True, timeout=LISTING_TIMEOUT_S)
    except Exception as error:  # The library passes on its HTTP client's errors, and changes client between versions.
        if snapshot := max(snapshots_of(name).glob("*"), key=lambda folder: folder.stat().st_mtime, default=None):
            downloaded = filter(Path.is_file, snapshot.rglob("*"))
            files = {str(file.relative_to(snapshot)): file.stat().st_size for file in downloaded}
            return Repository(name, snapshot.name, files, unreachable=_explain(error))
        raise Defect(_explain(error)) from error
    return Repository(name, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})


def fetch_model(
    repository: Repository, quant: str | None, convert_to: str | None, *, as_draft: bool, check: Check | None
) -> Path:
    """Download the GGUF file that `quant` selects, or else download and convert a checkpoint. Return the path.

    `quant` is a type or a file name, and defaults to Q4_K_M and then Q8_0. With `convert_to`, GGUF files are passed
    over. Without it, a checkpoint is converted to the type `quant`, or Q8_0. With `as_draft`, draft files are preferred
    to models. `check` sees a GGUF file's header before its download. Raises a Defect if nothing suits.
    """
    files = repository.file_bytes.keys()
    kinds = kinds_of(repository.file_bytes)
    ggufs = _candidates(kinds, quant, as_draft)
    if not convert_to and (chosen := _choose_gguf(ggufs, quant)):
        if missing := [part for part in part_names(chosen) if part not in files]:
            raise Defect(repository.unreachable or f"the repository lacks {missing[0]}, a part of this split model")
        if check:
            repository.check_header(part_names(chosen), check)
        repository.download(part_names(chosen))
        return repository.folder / chosen
    if checkpoint.is_checkpoint(files):
        return _fetch_checkpoint(repository, convert_to or quant)
    if repository.unreachable:
        raise Defect(repository.unreachable)
    if kinds and not ggufs:
        companions = ", ".join(map(_base, _models(kinds)))
        raise Defect(f"the repository has no model, only files that go with one: {companions}")
    if not ggufs:
        raise Defect("the repository has neither a GGUF file nor a safetensors checkpoint")
    if convert_to:
        raise Defect("the repository has no safetensors checkpoint to convert; choose a GGUF file with :QUANT")
    raise Defect(_why_none_chosen(ggufs, quant))


def fetch_block_draft(repository: Repository) -> bool:
    """Download the repository's checkpoint if it is a DFlash or DSpark draft, and return whether it is.

    Any checkpoint's config.json and shard index are downloaded to find out.
    """
    if not checkpoint.is_checkpoint(repository.file_bytes):
        return False
    repository.download(file for file in (checkpoint.CONFIG, checkpoint.SHARD_INDEX) if file in repository.file_bytes)
    if found := is_block_draft(repository.folder):
        repository.download(checkpoint.weight_files(repository.folder))
    return found


def fetch_projector(repository: Repository, quant: str | None) -> Path | None:
    """Download the repository's `mmproj` file that `quant` selects, by default in F16. Return None if it has none."""
    files = [file for file in sorted(repository.file_bytes) if re.search(r"mmproj.*\.gguf$", _base(file), re.I)]
    if not files and repository.unreachable:
        raise Defect(repository.unreachable)
    if not files:
        return None
    choices = (_matching(files, wanted) for wanted in ([quant] if quant else PROJECTOR_QUANTS))
    if (chosen := _only(next(filter(None, choices), [] if quant else files))) is None:
        names = ", ".join(map(_base, files))
        raise Defect(f"no single image encoder matches; give --mmproj hf:{repository.name}:FILE with one of {names}")
    repository.download([chosen])
    cache.remember(f"hf:{repository.name}:{_base(chosen)}", repository.folder / chosen)  # So that it is listed.
    return repository.folder / chosen


def fetch_checkpoint_projector(repository: Repository, type_name: str | None) -> Path | None:
    """Download the repository's checkpoint and convert its image encoder. Return None if it has none."""
    if not checkpoint.is_checkpoint(repository.file_bytes):
        return None
    repository.download(file for file in (*checkpoint.SMALL_FILES, *PROCESSOR_FILES) if file in repository.file_bytes)
    if not has_encoder(repository.folder):
        return None
    repository.download(checkpoint.weight_files(repository.folder))
    return convert_projector(repository.folder, _base(repository.name), type_name)


def convert_downloaded_projector(name: str, type_name: str | None) -> Path | None:
    """Convert the image encoder of repository `name`'s downloaded checkpoint, if it has one. No weights are fetched."""
    configs = snapshots_of(name).glob(f"*/{checkpoint.CONFIG}")
    config = max(configs, key=lambda path: path.lstat().st_mtime, default=None)
    if config is None or not has_encoder(folder := config.parent):
        return None
    if not all((folder / file).exists() for file in checkpoint.weight_files(folder)):
        raise Defect(f"its checkpoint is no longer here; --mmproj hf:{name} would download it again")
    if not any((folder / file).exists() for file in PROCESSOR_FILES):  # An earlier version did not fetch these.
        repository = replace(open_repository(name), commit=folder.name)
        repository.download(file for file in PROCESSOR_FILES if file in repository.file_bytes)
    return convert_projector(folder, _base(name), type_name)


def update_conversion(name: str, outdated: Path) -> Path:
    """Redo an older converter's file from repository `name`'s downloaded checkpoint, offline, and return the new path.

    If the checkpoint is gone or converting it fails, this logs a warning and returns `outdated`.
    """
    if path := convert_again(outdated, snapshots_of(name).glob("*")):
        return path
    reason = "was converted by an earlier version and is used as it is, since its checkpoint is no longer here"
    warn(f"{name} {reason}; delete {outdated} to download and convert it again")
    return outdated


def _fetch_checkpoint(repository: Repository, type_name: str | None) -> Path:
    target_type(type_name)  # An unknown type is refused before any download.
    repository.download(file for file in (*checkpoint.SMALL_FILES, *PROCESSOR_FILES) if file in repository.file_bytes)
    check_settings(repository.folder)  # Refuse what cannot be converted before its weights are fetched.
    repository.download(checkpoint.weight_files(repository.folder))
    return convert_once(repository.folder, _base(repository.name), type_name)


def _drop_killed_downloads(folder: Path) -> None:
    """Delete the partial downloads that dead processes left in a repository's folder of the Hugging Face cache.

    `huggingface_hub` gives each attempt its own file, and neither resumes nor removes the file of a killed process.
    """
    for piece in folder.glob("blobs/*.*.incomplete"):
        lock_path = folder.parent / ".locks" / folder.name / f"{piece.name.partition('.')[0]}.lock"
        with suppress(OSError), lock_path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This fails while a running download holds the lock.
            piece.unlink()


def _candidates(kinds: Mapping[str, Kind], quant: str | None, as_draft: bool) -> list[str]:
    """Return the GGUF files to choose among: the models or, with `as_draft`, the drafts if there are any.

    If `quant` matches no draft, the models are included too. If it is a file's full name, only files of that name are
    returned, whatever their kind.
    """
    named = [file for file in kinds if quant and _base(file).lower() == quant.lower()]
    models = [file for file, kind in kinds.items() if kind is Kind.MODEL]
    drafts = [file for file, kind in kinds.items() if as_draft and kind is Kind.DRAFT]
    if quant and not _matching(drafts, quant):
        return named or models + drafts
    return named or drafts or models


def _choose_gguf(ggufs: Collection[str], quant: str | None) -> str | None:
    """Return the one GGUF file whose name matches `quant`, or None if none or several do.

    Without `quant`, Q4_K_M and then Q8_0 are tried, and if neither matches, a lone model of any type is chosen. A split
    model counts once, as its first part, and only if no unsplit file matches.
    """
    for wanted in [quant] if quant else DEFAULT_QUANTS:
        if matches := _models(_matching(ggufs, wanted)):
            whole = [file for file in matches if part_names(file) == [file]]  # Some makers offer a model both ways.
            return _only(whole or matches)
    return None if quant else _only(_models(ggufs))


def _why_none_chosen(ggufs: Collection[str], quant: str | None) -> str:
    choices = ", ".join(map(_base, _models((_matching(ggufs, quant) if quant else None) or ggufs)))
    return f"no single file matches {quant or ' or '.join(DEFAULT_QUANTS)}; after a colon, name one of {choices}"


def _models(files: Iterable[str]) -> list[str]:
    """Return one file name for each model, with a split model represented by its first part."""
    return list(dict.fromkeys(part_names(file)[0] for file in files))


def _only(files: list[str]) -> str | None:
    return files[0] if len(files) == 1 else None


def _matching(files: Iterable[str], quant: str) -> list[str]:
    """Return the files whose name equals `quant` or, if none does, contains it as a whole word.

    So F16 does not match BF16, and Q6_K does not match Q6_K_L.
    """
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    exact = [file for file in files if _base(file).lower() == quant.lower()]
    return exact or [file for file in files if word.search(_base(file))]


def _explain(error: BaseException) -> str:
    """Return a one-line message that tells the user why a call to the hub failed."""
    match error:
        case errors.GatedRepoError():
            return "the repository is gated; accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "no such repository; check the name, or set HF_TOKEN if it is private"
        case errors.HFValidationError():
            return "not a valid repository name"
        case errors.HfHubHTTPError():
            return f"{constants.ENDPOINT} answered {error.response.status_code} {error.response.reason_phrase}"
        case errors.OfflineModeIsEnabled():
            return "not downloaded yet, and --offline or HF_HUB_OFFLINE is set"
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _explain(error.__cause__)
        case OSError() if error.strerror:
            return f"{error.strerror} in {constants.HF_HUB_CACHE}; HF_HOME can name another place"
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"cannot reach {constants.ENDPOINT} ({detail})"


def snapshots_of(name: str) -> Path:
    """Return the folder of the Hugging Face cache that has a folder for each downloaded commit of a repository."""
    return Path(constants.HF_HUB_CACHE).resolve() / f"models--{name.replace('/', '--')}" / "snapshots"


def _base(file: str) -> str:
    return PurePosixPath(file).name

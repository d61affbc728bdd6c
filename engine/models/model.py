"""Presents a model to the rest of the engine: its sizes, and a program for each shape of step."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from engine.errors import ModelFileError, StartupError
from engine.files import ModelFile, locate
from engine.models.architectures import architecture_of, take_decoder
from engine.models.decoder import Decoder
from engine.models.drafts import Draft, draft_taker, has_mtp_block, take_mtp
from engine.models.layout import ModelLayout
from engine.models.pooling import pooling_of
from engine.models.rope_flags import apply_rope_flags
from engine.models.support import check_servable
from engine.programs.builder import Builder
from engine.programs.kv_config import EXACT, CacheType, KVConfig
from engine.programs.operands import Extent, Rows
from engine.programs.program import OpList, Program, Purpose, Shape
from engine.programs.rollback import replay
from engine.settings import EngineSettings, Pooling
from engine.units import KIB

if TYPE_CHECKING:
    from engine.models.vision.encoder import ImageEncoder

# If every layer has a window, the pages in the prefix cache's tree hold no KV. They still get this size, so that the
# tree's own records count against the budget and are evicted.
EMPTY_PAGE_BYTES = 4 * KIB


class Model:
    """A model's weight groups, state sizes and operations, built from the file's header without loading weights.

    A draft model, if there is one, is part of the same Model. It adds weight groups, state and programs.
    """

    frees_pages = True  # Whether layers with a sliding window give back the pages behind it.
    pooling: Pooling | None = None  # Set in a PooledModel, which generates no tokens.
    reads_whole = False  # Whether tokens attend to later ones, so that a prompt cannot be cut into chunks.
    max_positions: int | None = None  # The limit of a table of positions, which --max-ctx cannot raise.
    encoder: "ImageEncoder | None" = None
    image_rows: Rows | None = None  # With an encoder: the scratch to which the host writes images' embeddings.
    has_bidirectional_images = False

    def __init__(
        self,
        file: ModelFile,
        kv_config: KVConfig = EXACT,
        take_draft: Callable[[ModelLayout, Decoder], Draft] | None = None,
        encoder: "ImageEncoder | None" = None,
    ) -> None:
        layout = ModelLayout(file, architecture_of(file), kv_config, frees_pages=self.frees_pages)
        if encoder:
            self.encoder, self.image_rows = encoder, Rows(Extent.ROWS, layout.size("embedding_length"))
            layout.bidirectional_images = encoder.bidirectional_layers(file)
            self.has_bidirectional_images = any(layout.bidirectional_images)
        decoder = take_decoder(layout)
        layout.require(any(layout.pages.page_bytes.values()), "none of its layers has attention")
        self.draft = draft = take_draft and take_draft(layout, decoder)

        self.file = file
        self.weight_groups = layout.groups
        self.kv_config = kv_config
        pages = (draft.layout if draft else layout).pages
        self.page_bytes = {kind: nbytes or EMPTY_PAGE_BYTES for kind, nbytes in pages.page_bytes.items()}
        self.recurrent_bytes = (draft.layout if draft else layout).recurrent_bytes
        self.context_tokens = layout.size("context_length")
        self.vocabulary_size = decoder.embedding.table.rows
        self.layer_count = len(decoder.layers)

        step = Builder(self.image_rows)
        hidden = draft.target_pass(step) if draft else decoder.hidden(step)
        without_logits = tuple(step.ops)
        self.logits = decoder.head(step, step.select_outputs(hidden))
        self.sampled_tokens = step.sample(self.logits)
        self.ops = tuple(step.ops)
        follows_prompt = draft is not None and draft.follows_prompt
        if decoder.stateless_layers and not follows_prompt:
            shortened = Builder(self.image_rows)
            list(islice(decoder.layer_outputs(shortened), self.layer_count - decoder.stateless_layers))
            prefill = tuple(shortened.ops)
        else:
            prefill = without_logits
        followup, results = draft.followup(hidden) if draft else ((), ())
        inputs = [self.image_rows] if self.image_rows else []
        self.op_lists = {  # Keyed by the step's purpose, and by whether any row needs logits.
            (Purpose.PLAIN, True): OpList(self.ops, followup, inputs, results),
            (Purpose.PLAIN, False): OpList(prefill, followup, inputs, results if follows_prompt else ()),
            (Purpose.VERIFY, True): OpList(self.ops, (*replay(without_logits), *followup), inputs, results),
            **{(Purpose.DRAFT, key): op_list for key, op_list in (draft.op_lists if draft else {}).items()},
        }
        self._programs: dict[Shape, Program] = {}

    def op_list(self, shape: Shape) -> OpList:
        """Return the operations of a step of this shape, without scratch offsets.

        They depend only on whether the step is plain, verifies draft tokens or runs the draft, and on whether it needs
        logits.
        """
        return self.op_lists[shape.purpose, shape.outputs > 0]

    def program(self, shape: Shape) -> Program:
        """Return the operations for this shape with their scratch laid out. Each program is built once and cached."""
        if shape not in self._programs:
            self._programs[shape] = self.op_list(shape).lay_out(shape)
        return self._programs[shape]


def open_model(settings: EngineSettings) -> Model:
    """Build the Model that the settings name, with its draft. Files are first downloaded or converted if necessary.

    If they name no draft, it gets the file's own MTP block, which `assemble` keeps only if memory allows.
    """
    from engine.models.vision import open_encoder  # An encoder is itself a Model.

    file = ModelFile(locate(settings.model, settings.convert_to, check=check_servable))
    apply_rope_flags(file, settings)
    if pooling := pooling_of(file, settings.pooling):
        from engine.models.pooled_model import PooledModel  # It imports this module.

        return PooledModel(file, pooling, kv_config_of(settings))
    kv_config = kv_config_of(settings)
    take_draft, encoder = draft_taker(settings), open_encoder(file, settings, kv_config)
    if settings.chooses_draft and has_mtp_block(file):
        with suppress(ModelFileError):  # A block that nobody asked for must not stop the start.
            return Model(file, kv_config, take_mtp, encoder)
    return Model(file, kv_config, take_draft, encoder)


def kv_config_of(settings: EngineSettings) -> KVConfig:
    """Return the KV cache's types, tail and window that the settings ask for. Raises StartupError if they clash."""
    keys, values = CacheType[settings.cache_type_k], CacheType[settings.cache_type_v]
    if keys.is_kvarn != values.is_kvarn:
        raise StartupError(
            f"--cache-type-k {keys.name} and --cache-type-v {values.name} cannot be mixed: "
            "use KVarN for both or for neither, such as -ctk kvarn8 -ctv kvarn4"
        )
    kv_config = KVConfig.of(keys, values, settings.kv_tail_tokens)
    if settings.speculates and 0 < kv_config.tail_tokens < settings.draft_width:
        raise StartupError(
            f"a KV tail of {kv_config.tail_tokens} tokens is shorter than the {settings.draft_width} draft tokens that "
            f"it must hold: raise --kv-tail-tokens to {settings.draft_width}, or lower --budget"
        )
    return replace(kv_config, window_tokens=settings.fa_window)

"""A model as the rest of the engine sees it: its sizes, and a program for each shape of step."""

from engine.errors import ModelFileError
from engine.files import ModelFile, locate
from engine.models.architectures import ARCHITECTURES
from engine.models.parts import Parts
from engine.programs.builder import Builder
from engine.programs.caching import EXACT, Caching
from engine.programs.program import Listing, Program, Shape
from engine.settings import EngineSettings


class Model:
    """Built from the file's header alone."""

    def __init__(self, file: ModelFile, caching: Caching = EXACT) -> None:
        architecture = file.text("general.architecture")
        if architecture not in ARCHITECTURES:
            supported = ", ".join(ARCHITECTURES)
            raise ModelFileError(file.path, f"unknown architecture {architecture!r} (supported: {supported})")
        parts = Parts(file, architecture, caching)
        rotated = any(key.startswith("prism.hadamard.") for key in file.metadata)
        parts.require(not rotated, "its weights are rotated (prism.hadamard), which is not supported")
        decoder = ARCHITECTURES[architecture](parts)
        parts.refuse_leftovers()
        parts.require(parts.page_bytes > 0, "none of its layers has attention")

        self.file = file
        self.weight_groups = parts.groups
        self.caching = caching
        self.page_bytes = parts.page_bytes
        self.recurrent_bytes = parts.recurrent_bytes
        self.context_tokens = parts.size("context_length")
        self.vocabulary_size = decoder.embedding.rows
        self.layer_count = len(decoder.layers)
        self.is_tied = decoder.output.weight is decoder.embedding

        step = Builder()
        hidden = decoder.hidden(step)
        self._reading = Listing(tuple(step.ops))
        self.logits = decoder.logits(step, step.select_outputs(hidden))
        self.picks = step.sample(self.logits)
        self.ops = tuple(step.ops)
        self._sampling = Listing(self.ops)
        self._programs: dict[Shape, Program] = {}

    def program(self, shape: Shape) -> Program:
        if shape not in self._programs:
            self._programs[shape] = (self._sampling if shape.outputs else self._reading).lay_out(shape)
        return self._programs[shape]


def open_model(settings: EngineSettings) -> Model:
    """A hub name or a checkpoint is first fetched or converted."""
    return Model(ModelFile(locate(settings.model, settings.convert_to)), settings.caching)

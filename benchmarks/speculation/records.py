"""The results of the speculation benchmark, in the form in which they are saved."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from benchmarks.measures import LLAMA_CPP, PARKADE

PLAIN, LOOKUP, DRAFT, MIX = SETTINGS = ("plain", "lookup", "draft", "mix")


@dataclass(frozen=True)
class Answer:
    """One server's answer to one prompt. Its first token comes from prefill, and is in none of the figures."""

    engine: str
    setting: str
    kind: str
    prompt: int  # Its index among those of its kind.
    temperature: float
    tokens: int
    decode_s: float
    proposed: int
    accepted: int
    text: str


@dataclass(frozen=True)
class Total:
    """The sums over some answers."""

    answers: int
    tokens: int
    decode_s: float
    accepted: int

    @classmethod
    def of(cls, answers: Iterable[Answer]) -> "Total":
        every = list(answers)
        tokens, accepted = sum(each.tokens for each in every), sum(each.accepted for each in every)
        return cls(len(every), tokens, sum(each.decode_s for each in every), accepted)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.decode_s if self.decode_s else 0.0

    @property
    def accepted_per_step(self) -> float:
        """Each step also gives one token that was not drafted."""
        return self.accepted / max(self.tokens - self.accepted, 1)

    @property
    def accepted_share(self) -> float:
        return self.accepted / max(self.tokens, 1)


@dataclass(frozen=True)
class Outcome:
    """The speeds of one draft on one prompt, with an entry for each round, as files before version 3 have them."""

    draft: str
    task: str
    plain: list[float]
    drafted: list[float]
    tokens_per_step: list[float]


@dataclass(frozen=True)
class Speculation:
    """The answers of every setting on one model."""

    title: str
    outcomes: list[Outcome] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def totals(self, engine: str, kind: str, temperature: float) -> dict[str, Total]:
        """Return the sums of each of the engine's settings."""
        ours = [
            each for each in self.answers if (each.engine, each.kind, each.temperature) == (engine, kind, temperature)
        ]
        settings = dict.fromkeys(each.setting for each in ours)
        return {setting: Total.of(each for each in ours if each.setting == setting) for setting in settings}

    def peer_ranking(self, kind: str, temperature: float) -> list[str]:
        """Return llama.cpp's settings from best to worst: by how many prompts they lasted, and then by speed."""
        totals = self.totals(LLAMA_CPP, kind, temperature)
        return sorted(totals, key=lambda name: (totals[name].answers, totals[name].tokens_per_s), reverse=True)

    def changed_answers(self) -> list[str]:
        """Describe each of Parkade's answers that differs from its first setting's. There should be none."""
        firsts: dict[tuple[str, int, float], Answer] = {}
        changed = []
        ours = [each for each in self.answers if each.engine == PARKADE]
        for each in sorted(ours, key=lambda answer: SETTINGS.index(answer.setting)):
            first = firsts.setdefault((each.kind, each.prompt, each.temperature), each)
            if (each.text, each.tokens) != (first.text, first.tokens):
                prompt = f"{each.kind} prompt {each.prompt + 1} at temperature {each.temperature:g}"
                changed.append(f"CHANGED: the answer to {prompt} differs between {first.setting} and {each.setting}.")
        return changed

"""The order in which sentences are kept."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

LEADS = 3  # The best few sentences are followed up.
MOST_LINKED = 3  # A word in more sentences than this links none of them.
MOST_LINKS = 2  # For each lead.

_WORD = re.compile(r"\w{4,}")


def ranked(by_score: Sequence[int], sentence: Callable[[int], str]) -> Iterator[int]:
    """By score, but with the sentences that share a rare word with one of the best straight after those.

    A question that takes two facts resembles only the first, which then names what the second is about.
    """
    leads = by_score[:LEADS]
    sought = set().union(*(_words(sentence(index)) for index in leads))
    places: dict[str, list[int]] = {word: [] for word in sought}
    for index in by_score:
        for word in sought.intersection(_WORD.findall(sentence(index))):
            if len(places[word]) <= MOST_LINKED:
                places[word].append(index)

    first = dict.fromkeys(leads)
    for lead in leads:
        links: Counter[int] = Counter()
        for word in _words(sentence(lead)):
            if len(places[word]) <= MOST_LINKED and _is_name(word):
                links.update(index for index in places[word] if index not in first)
        first |= dict.fromkeys(index for index, _ in links.most_common(MOST_LINKS))
    yield from first
    yield from (index for index in by_score if index not in first)


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(_WORD.findall(text)))


def _is_name(word: str) -> bool:
    """In a short text most words are rare. Those of names, numbers and identifiers are the ones that mean something."""
    return not (word.isalpha() and word.islower())

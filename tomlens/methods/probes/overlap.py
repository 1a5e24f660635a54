"""Finds the new statements whose scenarios already fitted or ranked a set of probes.

A *statement* is a labelled text, and a *scenario* is the statements about one story. Its name is
their `group`. `apply_probes` and the steering study must not count as tests the scenarios that were
in the probes' "fit" or "select" (ranking) split.

A name alone cannot tell, since two files may both call their scenarios 1, 2, 3. So two scenarios of
one name count as the same only where their texts agree. Two that tell the same story count as the
same under any names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from tomlens.methods.probes.result import Probes
from tomlens.methods.probes.splits import scenario_names, shared_stories
from tomlens.stories.statement import Statement

_SENTENCE = re.compile(r"[^.!?。！？:\n]{12,}")
# A word, or one character of a script that is written with no spaces.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


def held_out(probes: Probes, statements: Sequence[Statement]) -> list[str]:
    """The split that each statement's scenario had for these probes. A new scenario gets "test"."""
    splits = group_splits(probes)
    theirs, ours = _texts_by_group(probes.statements), _texts_by_group(statements)
    same = _same_scenarios(theirs, ours)
    stories = shared_stories([str(s.text) for s in (*probes.statements, *statements)])
    count = len(probes.statements)
    probed = zip(stories[:count], probes.splits, strict=True)
    used = {story: split for story, split in probed if split != "test"}
    return [
        (splits.get(group) if group in same else None) or used.get(story, "test")
        for group, story in zip(scenario_names(statements), stories[count:], strict=True)
    ]


def group_splits(probes: Probes) -> dict[str, str]:
    """The split, "fit" or "select", of each group that fitted or ranked the probes."""
    return {group: name for name, used in probes.record["groups"].items() for group in used}


def _texts_by_group(statements: Sequence[Statement]) -> dict[str, set[str]]:
    texts = defaultdict(set)
    for group, statement in zip(scenario_names(statements), statements, strict=True):
        texts[group].add(str(statement.text))
    return texts


def _same_scenarios(theirs: Mapping[str, set[str]], ours: Mapping[str, set[str]]) -> set[str]:
    """The groups of `ours` that are the scenario of the same name in `theirs`.

    Both map a group's name to its texts: `theirs` for the probed statements, `ours` for the new.
    """
    identifiers = {group: _identifiers(group, texts) for group, texts in theirs.items()}
    counts = Counter(one for own in identifiers.values() for one in own)
    named = [group for group in ours if group in theirs]
    # It is the same scenario if both share an identifier that no other probed scenario has.
    shared = {group: identifiers[group] & _identifiers(group, ours[group]) for group in named}
    same = {group for group in named if any(counts[one] == 1 for one in shared[group])}
    if not (rest := [group for group in named if group not in same]):
        return same
    # A story told in other words shares no sentence with its first telling, but its words are still
    # nearer to that scenario's than to any other's.
    vectors = _word_vectors([*theirs.values(), *(ours[group] for group in rest)])
    known, place = vectors[: len(theirs)].T, {group: n for n, group in enumerate(theirs)}
    nearest = set()
    for row, group in enumerate(rest, len(theirs)):
        cosines = (vectors[[row]] @ known).toarray()[0]
        if 0 < cosines[place[group]] >= cosines.max() - 1e-6:
            nearest.add(group)
    # By chance, about one new scenario is nearest to the one of its name. So these matches count
    # only if there are more than two, and more than half of those in question.
    return same | nearest if len(nearest) > max(2, len(rest) / 2) else same


def _identifiers(group: str, texts: set[str]) -> set[str]:
    """What identifies a scenario: its sentences, and perhaps its name.

    The name counts if most of its words occur in the texts, as those of "Anna-key" would.
    """
    text = "\n".join(texts).casefold()
    words = [word for word in _WORD.findall(group.casefold()) if word.isalpha() and len(word) > 2]
    told = set(words) & set(_WORD.findall(text)) - {"story", "item", "scenario"}
    sentences = set(map(str.strip, _SENTENCE.findall(text)))
    return sentences | {f"named {group}"} if 2 * len(told) > len(words) else sentences


def _word_vectors(scenarios: Sequence[set[str]]) -> sparse.csr_array:
    """A unit vector of the words of each scenario, weighted by inverse document frequency."""
    columns: dict[str, int] = {}
    cells = [
        (row, columns.setdefault(word, len(columns)))
        for row, texts in enumerate(scenarios)
        for word in {"", *_WORD.findall(" ".join(texts).casefold())}
    ]
    rows, words = np.array(cells).T
    weights = np.log((len(scenarios) + 1) / np.bincount(words))[words]
    lengths = np.sqrt(np.bincount(rows, weights**2))
    return sparse.csr_array((weights / lengths[rows], (rows, words)))

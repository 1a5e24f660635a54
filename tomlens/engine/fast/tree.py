"""Texts as a tree of tokens, so that a shared beginning is computed once."""

from dataclasses import dataclass

from tomlens.engine.runners.jobs import Item, TokenEdits, Tokens


@dataclass(frozen=True)
class Branch:
    """A text that added nodes to the tree: those of its path from `start` on."""

    tokens: Tokens
    path: list[int]
    start: int


class TokenTree:
    """A node is a token with its changes, after a given prefix. Equal nodes have equal values."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int, TokenEdits], int] = {}
        self.positions: list[int] = []
        self.changes: list[TokenEdits] = []
        self.branches: list[Branch] = []
        # An item's slots: its prompt's nodes, then those of each answer less its last token.
        self.slots: dict[Item, list[int]] = {}

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def trunk(self) -> list[tuple[int, TokenEdits]]:
        """What all texts begin with, short of any last token: the first nodes, in order."""
        first, *others = self.branches
        length = min([len(first.tokens) - 1, *(branch.start for branch in others)])
        return list(zip(first.tokens[:length], self.changes, strict=False))

    def add(self, item: Item) -> None:
        if item not in self.slots:
            prompt = self._path(item, item.prompt, [])
            answers = [self._path(item, item.prompt + a[:-1], prompt) for a in item.answers]
            self.slots[item] = prompt + [node for path in answers for node in path[len(prompt) :]]

    def _path(self, item: Item, tokens: Tokens, known: list[int]) -> list[int]:
        before, path = len(self), list(known)
        for position in range(len(known), len(tokens)):
            changes, new = item.changes_at(position), len(self.positions)
            node = self._children.setdefault(
                (path[-1] if path else -1, tokens[position], changes), new
            )
            if node == new:
                self.positions.append(position)
                self.changes.append(changes)
            path.append(node)
        if added := len(self) - before:
            self.branches.append(Branch(tokens, path, len(tokens) - added))
        return path

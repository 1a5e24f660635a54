"""Texts as a tree of tokens, so that a shared beginning is computed once."""

from dataclasses import dataclass

from tomlens.engine.edits import Item, Tokens


@dataclass(frozen=True)
class Branch:
    """A text that added nodes to the tree: those of its path from `start` on."""

    tokens: Tokens
    path: list[int]
    start: int


class TokenTree:
    """A node is a token after a given prefix. Equal nodes have equal activations."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self.positions: list[int] = []
        self.branches: list[Branch] = []
        # An item's slots: its prompt's nodes, then those of each answer less its last token.
        self.slots: dict[Item, list[int]] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def add(self, item: Item) -> None:
        if item not in self.slots:
            slots = list(self._path(item.prompt))
            for answer in item.answers:
                slots += self._path(item.prompt + answer[:-1])[len(item.prompt) :]
            self.slots[item] = slots

    def _path(self, tokens: Tokens) -> list[int]:
        before, node, path = len(self), -1, []
        for position, token in enumerate(tokens):
            node = self._children.setdefault((node, token), len(self))
            if node == len(self):
                self.positions.append(position)
            path.append(node)
        if added := len(self) - before:
            self.branches.append(Branch(tokens, path, len(tokens) - added))
        return path

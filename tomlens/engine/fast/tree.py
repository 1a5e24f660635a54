"""A prefix tree of texts, by which a beginning that several texts share is computed once.

The fast engine adds *items* to the tree: tokenized prompts, each with the answers to score. An item
may carry *token edits*, the user's changes to the activations of single tokens, such as an
ablation. The model then runs once over all nodes with no patches, which is called the *unedited
run* (`unedited.py`).
"""

from collections.abc import Iterable
from typing import NamedTuple

from tomlens.engine.runners.jobs import Item, TokenEdits, Tokens


class Branch(NamedTuple):
    """A text that added nodes to the tree.

    Attributes:
        tokens: The whole text.
        path: The node of each of its tokens.
        start: The position from which its nodes were new.
    """

    tokens: Tokens
    path: list[int]
    start: int


class TokenTree:
    """A prefix tree (a trie) of the prompts and answers of some items.

    A node is one token, with its token edits, after a given sequence of nodes. So a node has the
    same activations in every text that passes through it. Nodes are numbered as they are added, and
    a node's number is its row in the unedited run.

    Attributes:
        positions: The position in the text of each node.
        token_edits: The token edits of each node.
        nodes_of: For each item, the nodes of its prompt, and then those of each answer without its
            last token, which is only predicted.
    """

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._children: dict[tuple[int, int, TokenEdits], int] = {}
        self.positions: list[int] = []
        self.token_edits: list[TokenEdits] = []
        self.branches: list[Branch] = []
        self.nodes_of: dict[Item, list[int]] = {}
        for item in items:
            self.add(item)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def common_prefix(self) -> list[tuple[int, TokenEdits]]:
        """The tokens, with their edits, that all texts begin with. They are the first nodes.

        It never includes the last token of a text.
        """
        first, *others = self.branches
        length = min([len(first.tokens) - 1, *(branch.start for branch in others)])
        return list(zip(first.tokens[:length], self.token_edits, strict=False))

    def add(self, item: Item) -> None:
        """Add an item's prompt, and each of its answers as a branch after the prompt."""
        if item not in self.nodes_of:
            prompt = self._path(item, item.prompt, [])
            paths = [self._path(item, item.prompt + a[:-1], prompt) for a in item.answers]
            self.nodes_of[item] = prompt + [node for path in paths for node in path[len(prompt) :]]

    def _path(self, item: Item, tokens: Tokens, known: list[int]) -> list[int]:
        """Return the nodes of a text whose first nodes are `known`, adding any that are new."""
        before, path = len(self), list(known)
        for position in range(len(known), len(tokens)):
            token_edits, new = item.token_edits_at(position), len(self.positions)
            parent = path[-1] if path else -1
            node = self._children.setdefault((parent, tokens[position], token_edits), new)
            if node == new:
                self.positions.append(position)
                self.token_edits.append(token_edits)
            path.append(node)
        if added := len(self) - before:
            self.branches.append(Branch(tokens, path, len(tokens) - added))
        return path

"""The one thing that decoding needs of a model: batched, cached next-token logits."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor


class Cursor(Protocol):
    """A batch of texts in progress, with whatever the model caches about them."""

    @property
    def logits(self) -> Tensor:
        """``[batch, vocabulary]``: the next token's logits or log-probabilities."""

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        """Append one of `tokens` to each text, after keeping only `rows` if they are given.

        `rows` holds indices. One may come several times, where texts that were alike part ways.
        """


class NextTokenModel(Protocol):
    """A language model as decoding sees it."""

    @property
    def vocabulary(self) -> Hashable:
        """Equal for two models only if every token id means the same to both."""

    @property
    def context(self) -> int | None:
        """The most tokens that the model can read, or None if there is no limit."""

    def start(self, prompts: Tensor) -> Cursor:
        """Read `prompts`, int64 ``[batch, length]`` without padding."""

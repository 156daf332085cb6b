"""A batch of texts in progress, of which the models read each distinct one once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fl_naf.models import NextTokenModel


class Prefixes:
    """The cursors of `models` over `prompts`, ``[texts, length]``.

    Attributes
    ----------
    prefix_of
        ``[unfinished texts]``: each one's row of `logits`.
    """

    def __init__(self, models: Sequence[NextTokenModel], prompts: Tensor) -> None:
        distinct, self.prefix_of = prompts.unique(dim=0, return_inverse=True)
        self._models, self._count = models, len(distinct)
        once = {id(model): model for model in models}
        self._cursors = {key: model.start(distinct) for key, model in once.items()}

    def logits(self) -> list[Tensor]:
        """``[prefixes, vocabulary]`` for each model."""
        found = {key: cursor.logits for key, cursor in self._cursors.items()}
        return [found[id(model)] for model in self._models]

    def advance(self, tokens: Tensor, going: Tensor) -> None:
        """Append one of `tokens` to each text, and keep the texts that are `going`."""
        base = int(tokens.max()) + 1
        extended = (self.prefix_of * base + tokens)[going]
        distinct, self.prefix_of = extended.unique(return_inverse=True)
        rows = distinct // base
        unchanged = torch.equal(rows, torch.arange(self._count))
        self._count = len(rows)
        for cursor in self._cursors.values():
            cursor.advance(distinct % base, None if unchanged else rows)

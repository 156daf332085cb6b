"""Sort texts into batches, and take each batch to its end."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import as_completed
from functools import cache
from threading import Event

import numpy as np
import torch
from torch import Tensor

from fl_naf.decoding.texts import TextBatch
from fl_naf.models import CachedLSTM, NextTokenModel
from fl_naf.models.products import rows_within
from fl_naf.models.threads import batch_pool
from fl_naf.progress import task

Tokens = Sequence[Sequence[int]]
# 256 texts of `lstm-4m`, by which its matrix products are at full speed.
_LOGITS_PER_BATCH = 2_600_000


def split(prompts: Tokens, forced: Tensor | None, vocabulary_size: int) -> list[Tensor]:
    """The numbers of the `prompts` in each batch. A batch's prompts have one length."""
    order: Sequence[int] = range(len(prompts))
    if forced is not None:  # Texts that end together share a batch, which then stays full.
        order = (forced < 0).sum(1).argsort(stable=True).tolist()
    by_length = defaultdict(list)
    for number in order:
        by_length[len(prompts[number])].append(number)
    most = rows_within(_LOGITS_PER_BATCH, vocabulary_size)
    return [rows for same in by_length.values() for rows in torch.tensor(same).split(most)]


def finish(
    batches: Sequence[TextBatch], models: Sequence[NextTokenModel], prompts: Tokens, length: int
) -> None:
    """Take every batch to its end, at most `length` tokens on."""
    _keep_freed_pages()
    stopped = Event()

    @torch.inference_mode(torch.is_inference_mode_enabled())  # Each thread has its own mode.
    @torch.no_grad()
    def finish_one(batch: TextBatch) -> None:
        tokens = np.array([prompts[row] for row in batch.rows.tolist()], np.int64)
        texts = _Prefixes(models, torch.from_numpy(tokens))
        while not stopped.is_set():
            chosen, going = batch.step(texts.logits(), texts.prefix_of)
            progress.advance(len(going) + int((~going).sum()) * (length - batch.position))
            if not going.any():
                return
            texts.advance(chosen, going)

    # No other kind of model is known to be safe in several threads at once.
    lstms = all(type(model) is CachedLSTM and model.embedding.is_cpu for model in models)
    with task("Decoding", len(prompts) * length) as progress:
        if lstms and len(batches) > 1 and torch.get_num_threads() > 1:
            with batch_pool() as pool:
                try:
                    for done in as_completed([pool.submit(finish_one, batch) for batch in batches]):
                        done.result()
                finally:  # After an error or Ctrl-C, the other threads stop at their next token.
                    stopped.set()
        else:
            for batch in batches:
                finish_one(batch)


class _Prefixes:
    """Cursors over `prompts`, ``[texts, length]``. Each distinct text is read once.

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


@cache
def _keep_freed_pages() -> None:
    """Have each step's logits reuse the last one's memory: fresh pages halve their product's speed.

    glibc keeps free memory up to twice the largest block, under 32 MiB, that it has seen freed.
    """
    np.empty(31 << 20, np.uint8)

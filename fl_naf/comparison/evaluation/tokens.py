"""The tokens that models are scored on, and one model's score on each of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fl_naf.errors import InputError
from fl_naf.units import name_hash

if TYPE_CHECKING:
    from fl_naf.data import Corpus
    from fl_naf.models.family import Family

# A batch has this many logits at most (unless one row has more), which bounds memory.
_LOGITS_PER_BATCH = 3_000_000

# Scores are matrices [measure, token]. The last two rows are there only where k is measured,
# and are NaN exactly where the decoder abstains. `KNOWN_LOG_PROB` is the target's log-probability
# given that the next token is a known word, and means nothing where the target is not one.
LOG_PROB, HIT, KNOWN_LOG_PROB, K_MAX, K_KL = range(5)


@dataclass(frozen=True)
class Batch:
    """Rows of about one length, the targets that they really hold, and `known_words`."""

    inputs: Tensor
    real: Tensor
    targets: Tensor
    known: Tensor

    def logits(self, module: nn.Module) -> Tensor:
        """The module's logits for each real target, as [token, vocabulary]."""
        device = next(module.parameters()).device
        logits = module(self.inputs.to(device))
        return logits.flatten(0, 1) if self.real.all() else logits[self.real.to(device)]


class Tokens:
    """Every real target of some right-padded rows, in one fixed order.

    Attributes
    ----------
    batches
        The rows, longest first, so that next to no padding is computed.
    previous, targets
        Each target, and the token before it.
    owners
        The number of the unit that wrote each target.
    scored
        Whether each target is a known word, and so counts towards accuracy. All count towards
        loss and k.
    """

    def __init__(self, family: Family, rows_by_unit: Iterable[np.ndarray]) -> None:
        rows_by_unit = [rows for rows in rows_by_unit if len(rows)]
        lengths = [(rows[:, 1:] != family.pad).sum(axis=1) for rows in rows_by_unit]
        listed = [
            (owner, row[: length + 1])
            for owner, rows in enumerate(rows_by_unit)
            for row, length in zip(rows, lengths[owner], strict=True)
            if length
        ]
        listed.sort(key=lambda entry: -len(entry[1]))
        nothing = np.zeros(0, np.int64)
        self.previous = np.concatenate([nothing, *(row[:-1] for _, row in listed)])
        self.targets = np.concatenate([nothing, *(row[1:] for _, row in listed)])
        owners = np.concatenate([nothing, *(np.full(len(row) - 1, n) for n, row in listed)])
        present, self.owners = np.unique(owners, return_inverse=True)
        self.units = len(present)
        known = known_words(family)
        self.scored = known[self.targets]
        self.batches: list[Batch] = []
        first = 0
        while first < len(listed):
            width = len(listed[first][1]) - 1
            count = max(1, _LOGITS_PER_BATCH // (family.vocabulary_size * width))
            self.batches.append(_batch([row for _, row in listed[first : first + count]], known))
            first += count

    def __len__(self) -> int:
        return len(self.targets)


def known_words(family: Family) -> np.ndarray:
    """Whether each token is a word: not the unknown word, the end of a text or padding."""
    return ~np.isin(np.arange(family.vocabulary_size), family.unscored)


def _batch(rows: list[np.ndarray], known: np.ndarray) -> Batch:
    padded = np.full((len(rows), len(rows[0])), -1, np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    tokens = torch.from_numpy(padded)
    real = tokens[:, 1:] >= 0
    return Batch(tokens[:, :-1].clamp(min=0), real, tokens[:, 1:][real], torch.from_numpy(known))


def by_hash(units: Iterable[str]) -> list[str]:
    """`units` in an order that depends on their names alone, so any prefix is a fair sample."""
    return sorted(units, key=lambda unit: name_hash("evaluation", unit))


def read_tokens(
    family: Family, corpus: Corpus, units: list[str], limit: int, enough: float = np.inf
) -> Tokens:
    """The first `limit` rows of each of `units`, stopping once there are `enough` targets."""
    rows_by_unit, count = [], 0
    for unit in units:
        rows = family.sequences(corpus, unit, limit)
        rows_by_unit.append(rows)
        count += int((rows[:, 1:] != family.pad).sum())
        if count >= enough:
            break
    return Tokens(family, rows_by_unit)


def argmax(values: Tensor) -> Tensor:
    """The index of each row's first largest value. NumPy's is several times torch's on a CPU."""
    if values.device.type == "cpu":
        return torch.from_numpy(values.numpy().argmax(axis=1))
    return values.argmax(dim=1)


@torch.no_grad()
def model_scores(module: nn.Module, batch: Batch, *, with_known: bool = True) -> Tensor:
    """One model's scores on a batch, up to k. A diverged model is wrong everywhere."""
    logits = batch.logits(module).float()
    targets = batch.targets.to(logits.device)
    log_prob = -nn.functional.cross_entropy(logits, targets, reduction="none")
    hit = (argmax(logits) == targets) & ~log_prob.isnan()
    scores = [log_prob, hit.float()]
    if with_known:
        logits = logits + batch.known.to(logits).log()
        scores.append(-nn.functional.cross_entropy(logits, targets, reduction="none"))
    return torch.stack(scores).nan_to_num(-np.inf, neginf=-np.inf).cpu()


def score(family: Family, module: nn.Module, rows: np.ndarray) -> dict[str, float]:
    """The `loss` and top-1 `accuracy` of `module` on right-padded token rows.

    Loss is in nats over all real targets, and infinite for a diverged model. Accuracy leaves out
    the family's `unscored` targets.
    """
    tokens = Tokens(family, [np.asarray(rows)])
    if not len(tokens):
        raise InputError("There are no tokens to score. Give at least one row with a target.")
    was_training = module.training
    module.eval()
    try:
        scores = [model_scores(module, batch, with_known=False) for batch in tokens.batches]
    finally:
        module.train(was_training)
    log_prob, hit = torch.cat(scores, dim=1).double().numpy()
    accuracy = hit[tokens.scored].sum() / max(tokens.scored.sum(), 1)
    return {"loss": float(-log_prob.mean()), "accuracy": float(accuracy)}

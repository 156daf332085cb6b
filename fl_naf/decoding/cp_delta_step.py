"""One token of unmodified max CP-Δ, at one float64 exponential for each logit.

It gives what `step.next_token` and `paths.draw` give, without building log-probabilities.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Rows are taken a few at a time, in buffers that stay in the processor's cache.
_VALUES_PER_CHUNK = 1 << 19
# While the logarithm of every sum is within this, nothing that matters overflows or underflows.
_LOG_RANGE = 200
_LOG_2 = math.log(2)


def cp_delta_step(
    logits: Sequence[Tensor], prefix_of: Tensor, picks: Tensor, *, with_kl: bool
) -> tuple[Tensor, ...] | None:
    """Each text's token, its log-probability under CP-Δ and each safe model, -log Z and the KLs.

    Where a sum leaves the range in which this is exact, or is NaN, it returns None: use log space.

    Parameters
    ----------
    logits
        ``[prefixes, vocabulary]`` for each safe model.
    prefix_of
        ``[texts]``: each text's row of `logits`.
    picks
        ``[texts]``: integers are the tokens, and floats are uniform numbers to draw them by.
    """
    prefixes, size = logits[0].shape
    rows = min(prefixes, max(1, _VALUES_PER_CHUNK // (len(logits) * size)))
    weights = logits[0].new_empty((len(logits), rows, size), dtype=torch.float64)
    logs = torch.empty_like(weights) if with_kl else weights
    totals, shared = weights.new_empty(len(logits), prefixes, 1), weights.new_empty(prefixes)
    gaps = weights.new_full((len(logits), prefixes), math.nan)
    drawing = picks.is_floating_point()
    tokens = torch.zeros_like(prefix_of) if drawing else picks
    for first in range(0, prefixes, rows):
        chunk, used = slice(first, first + rows), slice(min(rows, prefixes - first))
        for own, part in zip(logs, logits, strict=True):
            own[used].copy_(part[chunk])
        lowest = _lowest(logs[:, used].mul_(1 / _LOG_2), weights[:, used], totals[:, chunk])
        torch.sum(lowest, -1, out=shared[chunk])
        if with_kl:
            gaps[:, chunk] = _gaps(logs[:, used], totals[:, chunk], lowest)
        if drawing:
            texts = ((prefix_of >= first) & (prefix_of < first + rows)).nonzero()[:, 0]
            tokens[texts] = _draw(lowest, prefix_of[texts] - first, picks[texts])

    log_totals = totals[..., 0].log()
    k_max = log_totals[0] - shared.log()
    kl = k_max - gaps * (_LOG_2 / shared)
    in_range = (log_totals.abs() < _LOG_RANGE).all() and (k_max < _LOG_RANGE).all()
    if not in_range or (with_kl and not kl.isfinite().all()):
        return None
    safe = torch.stack([part[prefix_of, tokens].double() for part in logits], dim=1)
    safe -= log_totals.T[prefix_of]
    k_max, kl = k_max.clamp_(min=0)[prefix_of], kl.clamp_(min=0).T[prefix_of]
    return tokens, safe.amin(1) + k_max, safe, k_max, kl


def _lowest(logs: Tensor, weights: Tensor, totals: Tensor) -> Tensor:
    """The least probability of each token, times the first model's total. Fills in `totals`."""
    torch.sum(torch.exp2(logs, out=weights), -1, keepdim=True, out=totals)
    for own, total in zip(weights[1:], totals[1:], strict=True):
        torch.minimum(weights[0], own.mul_(totals[0] / total), out=weights[0])
    return weights[0]


def _gaps(logs: Tensor, totals: Tensor, lowest: Tensor) -> Tensor:
    """The sum of `lowest` times log2(q / least q), for each safe model q. Overwrites `logs`."""
    logs[1:] -= (totals[1:] / totals[0]).log2_()
    return logs.sub_(logs.amin(0)).mul_(lowest).sum(-1)


def _draw(weights: Tensor, rows: Tensor, uniform: Tensor) -> Tensor:
    """For each of `rows`, a token in proportion to its weight. Overwrites `weights`."""
    running = weights.cumsum_(-1)[rows]
    point = uniform[:, None] * running[:, -1:]
    return torch.searchsorted(running, point, right=True)[:, 0]

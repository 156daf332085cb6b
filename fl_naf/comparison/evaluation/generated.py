"""What a token of CP-Δ costs along its own text, which is where k really accumulates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from fl_naf.decoding import cp_delta

if TYPE_CHECKING:
    from fl_naf.models.family import Family

_TOKENS = 3000
_VALUES_PER_STEP = 250_000


@torch.no_grad()
def generated_costs(
    family: Family, safe: Sequence[nn.Module], longest: int, divergence: Literal["max", "kl"]
) -> dict[str, Any] | None:
    """Sample texts from CP-Δ, and give the mean k of a token: None if a safe model has diverged.

    Each text runs from the start token to the end token, or to `longest` tokens. By the chain
    rule, `k_kl` sums each safe model's divergence along the text before taking the largest.
    """
    device = next(safe[0].parameters()).device
    generator = torch.Generator().manual_seed(0)
    decoders = [family.decoder(module) for module in safe]
    batch = max(1, min(_VALUES_PER_STEP // family.vocabulary_size, _TOKENS // longest))
    prompts = torch.tensor([family.encode("")] * batch, device=device)
    tokens = sequences = 0
    k_max, k_kl = 0.0, torch.zeros(len(safe), dtype=torch.float64)
    while tokens < _TOKENS:
        cursors = [decoder.start(prompts) for decoder in decoders]
        sequences += batch
        for length in range(1, longest + 1):
            logits = torch.stack([cursor.logits for cursor in cursors]).cpu()
            if logits.isnan().any():
                return None
            log_q = logits.log_softmax(dim=2, dtype=torch.float64)
            combined = cp_delta(log_q, divergence=divergence)
            p = combined.log_probs.exp()
            k_max += float(combined.k_max.sum())
            k_kl += torch.where(p > 0, p * (combined.log_probs - log_q), 0).sum(dim=(1, 2))
            tokens += len(p)
            drawn = _draw(p, generator)
            going = (drawn != family.end).nonzero()[:, 0]
            if length == longest or not len(going):
                break
            for cursor in cursors:
                cursor.advance(drawn[going].to(device), going.to(device))
    return {
        "sequences": sequences,
        "tokens": tokens,
        "k_max": k_max / tokens,
        "k_kl": max(float(k_kl.max()), 0.0) / tokens,
    }


def _draw(p: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One token a row. `torch.multinomial` would draw a random number for every word."""
    cumulative = p.cumsum(dim=1)
    points = torch.rand(len(p), 1, dtype=p.dtype, generator=generator) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp(max=p.shape[1] - 1)

"""Exact utility and k of every decoder over the safe models, prompt by prompt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fl_naf.comparison.evaluation.tokens import HIT, K_KL, K_MAX, LOG_PROB, Batch, argmax
from fl_naf.decoding import Combined, Decoder, cp_delta, cp_kappa
from fl_naf.errors import InputError

if TYPE_CHECKING:
    from fl_naf.models.family import Family

_GENERATED_TOKENS = 3000
# Prompts are taken a few at a time, so that they stay in the processor's cache.
_VALUES_PER_CHUNK = {"cpu": 130_000}
_VALUES_PER_CHUNK_ELSEWHERE = 4_000_000


@dataclass(frozen=True)
class Ensemble:
    """The safe models by name, and the unprotected model that CP-κ filters, if there is one."""

    safe: dict[str, nn.Module]
    unprotected: dict[str, nn.Module]
    kappas: Sequence[float]

    def decoders(self) -> dict[str, dict[str, Any]]:
        """The `method` (and `kappa`) of everything that `scores` scores, by name, in its order."""
        found: dict[str, dict[str, Any]] = {name: {"method": "safe"} for name in self.safe}
        found |= {name: {"method": name} for name in ("cp-delta-max", "cp-delta-kl")}
        for name in self.unprotected:
            found[name] = {"method": "unprotected"}
            for kappa in self.kappas:
                for method in ("cp-kappa", "cp-kappa-smooth"):
                    found[f"{method}-{kappa:g}"] = {"method": method, "kappa": kappa}
        return found

    @torch.no_grad()
    def scores(self, batch: Batch) -> Tensor:
        """Every decoder's scores on a batch, as [decoder, measure, token]."""
        safe = [batch.logits(module) for module in self.safe.values()]
        unprotected = [batch.logits(module) for module in self.unprotected.values()]
        device, size = safe[0].device, safe[0].shape[1]
        step = max(1, _VALUES_PER_CHUNK.get(device.type, _VALUES_PER_CHUNK_ELSEWHERE) // size)
        targets = batch.targets.to(device)
        chunks = [
            decoder_scores(
                torch.stack([logits[at : at + step] for logits in safe + unprotected]),
                len(safe),
                targets[at : at + step],
                self.kappas,
            )
            for at in range(0, len(targets), step)
        ]
        return torch.cat(chunks, dim=2).float().cpu()


def decoder_scores(logits: Tensor, shards: int, targets: Tensor, kappas: Sequence[float]) -> Tensor:
    """Scores [decoder, measure, prompt] in the order of `Ensemble.decoders`.

    `logits` is [model, prompt, vocabulary]: `shards` safe models, then the unprotected one if
    there is one. Where a model that it needs has diverged, a decoder is wrong and k is infinite.
    """
    log_probs = logits.log_softmax(dim=2, dtype=torch.float64)
    diverged = log_probs[..., 0].isnan()
    if diverged.any():
        log_probs[diverged] = -math.inf  # No decoder can then offer any token of it.
    safe = log_probs[:shards]
    plain = [Combined(model, safe, model.new_zeros(len(targets))) for model in log_probs]
    found = [_measure(model, targets) for model in plain[:shards]]
    found += [_measure(cp_delta(safe, kind, normalised=True), targets) for kind in ("max", "kl")]
    for model in plain[shards:]:
        found.append(unfiltered := _measure(model, targets))
        for kappa in kappas:
            # Where no token is over the threshold, both kinds of CP-κ are the model itself.
            over = (unfiltered[K_MAX] > kappa).nonzero()[:, 0]
            own, others = model.log_probs.index_select(0, over), safe.index_select(1, over)
            for smooth in (False, True):
                found.append(unfiltered.clone())
                if len(over):
                    filtered = cp_kappa(own, others, kappa, smooth, normalised=True)
                    found[-1][:, over] = _measure(filtered, targets[over])
    scores = torch.stack(found)
    scores[:, K_MAX:, diverged[:shards].any(dim=0)] = math.inf
    scores[shards + 2 :, K_MAX:, diverged[shards:].any(dim=0)] = math.inf
    return scores


def _measure(decoded: Combined, targets: Tensor) -> Tensor:
    """Scores [measure, prompt]."""
    scores = decoded.log_probs.new_empty(4, len(targets))
    scores[LOG_PROB] = decoded.log_probs.gather(1, targets[:, None])[:, 0]
    scores[HIT] = (argmax(decoded.probs) == targets) & scores[LOG_PROB].isfinite()
    scores[K_MAX], scores[K_KL] = decoded.k_max, decoded.k_kl
    scores[K_MAX:].masked_fill_(decoded.log_mass.isneginf(), math.nan)
    return scores


def generated_costs(
    family: Family, safe: dict[str, nn.Module], longest: int, method: str
) -> dict[str, Any] | None:
    """The mean k of a token along CP-Δ's own text, or None if a safe model has diverged.

    Each text runs from the start token to the end token, or to `longest` tokens. By the chain
    rule, `k_kl` sums each safe model's divergence along the text before taking the largest.
    """
    models = {name: family.decoder(module) for name, module in safe.items()}
    decoder = Decoder(models, method, end=family.end)
    prompts = [family.encode("")] * max(1, _GENERATED_TOKENS // (2 * longest))
    tokens, sequences, k_max, kl = 0, 0, 0.0, torch.zeros(len(safe), dtype=torch.float64)
    while tokens < _GENERATED_TOKENS:
        try:
            texts = decoder.sample(prompts, longest, seed=sequences)
        except InputError:
            return None
        assert texts.kl is not None
        tokens, sequences = tokens + int(texts.lengths.sum()), sequences + len(prompts)
        k_max, kl = k_max + float(texts.k_max.sum()), kl + texts.kl.sum(dim=(0, 1))
    costs = {"k_max": k_max / tokens, "k_kl": float(kl.max()) / tokens}
    return {"sequences": sequences, "tokens": tokens, **costs}

"""Exact utility and k of every decoder over the safe models, prompt by prompt.

`fl_naf.decoding` defines these decoders and returns whole distributions. Here only four numbers a
prompt are needed, so all decoders share one set of intermediate values, in float64, a few
prompts at a time so that they stay in the processor's cache. The tests hold the two together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fl_naf.comparison.evaluation.tokens import HIT, K_KL, K_MAX, LOG_PROB, Batch, argmax

_VALUES_PER_CHUNK = {"cpu": 65_000}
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
    probs = _exp(log_probs)
    prompts = _Prompts(log_probs[:shards], log_probs[:shards].amin(dim=0), targets)
    found = [prompts.measure(log_probs[shard], probs[shard]) for shard in range(shards)]
    for combined in (prompts.log_floor, prompts.safe.mean(dim=0)):
        log_p = combined.log_softmax(dim=1)
        found.append(prompts.measure(log_p, _exp(log_p)))
    if len(logits) > shards:
        log_p, p = log_probs[shards], probs[shards]
        plain = prompts.measure(log_p, p)
        found.append(plain)
        untouched, broken = plain.clone(), plain[K_MAX].isinf()
        untouched[LOG_PROB, broken], untouched[HIT, broken] = -math.inf, 0
        for kappa in kappas:
            # Where no token is over the threshold, both kinds of CP-κ are the model itself.
            over = ((plain[K_MAX] > kappa) & ~broken).nonzero()[:, 0]
            hard, smooth = untouched.clone(), untouched.clone()
            if len(over) == len(targets):
                hard, smooth = prompts.filtered(log_p, p, kappa)
            elif len(over):
                some = prompts.subset(over)
                hard[:, over], smooth[:, over] = some.filtered(log_p[over], p[over], kappa)
            found += [hard, smooth]
    return torch.stack(found)


def _exp(values: Tensor) -> Tensor:
    # `Tensor.exp` goes through MKL, and takes three times as long on AMD processors.
    return (values * math.log2(math.e)).exp2_()


@dataclass(frozen=True)
class _Prompts:
    """The safe models' log-probabilities [shard, prompt, vocabulary], and their minimum."""

    safe: Tensor
    log_floor: Tensor
    targets: Tensor

    def subset(self, index: Tensor) -> _Prompts:
        return _Prompts(self.safe[:, index], self.log_floor[index], self.targets[index])

    def measure(self, log_p: Tensor, p: Tensor) -> Tensor:
        """The scores of a distribution that is positive everywhere."""
        scores = self._utility_and_kl(log_p, p)
        scores[K_MAX] = (log_p - self.log_floor).amax(dim=1)
        broken = scores[LOG_PROB].isnan()
        scores[LOG_PROB].masked_fill_(broken, -math.inf)
        scores[HIT].masked_fill_(broken, 0)
        scores[K_MAX:].nan_to_num_(math.inf, posinf=math.inf).clamp_(min=0)
        return scores

    def filtered(self, log_p: Tensor, p: Tensor, kappa: float) -> tuple[Tensor, Tensor]:
        """The scores of hard and smooth CP-κ, on prompts where some token is over `kappa`."""
        excess = log_p - self.log_floor
        kept = torch.le(excess, kappa, out=torch.empty_like(p))
        weights = p * kept
        acceptance = weights.sum(dim=1)
        log_acceptance = acceptance.log()
        hard = self._utility_and_kl(log_p, weights)
        hard[LOG_PROB] += self._at_target(kept).log() - log_acceptance
        # Zeroing the rejected would hide a negative maximum, so they are pushed far down instead.
        hard[K_MAX] = excess.add_(kept.sub_(1), alpha=1e300).amax(dim=1) - log_acceptance
        hard[K_KL] = hard[K_KL] / acceptance - log_acceptance
        abstains = acceptance == 0
        hard[LOG_PROB].masked_fill_(abstains, -math.inf)
        hard[HIT].masked_fill_(abstains, 0)
        hard[K_MAX:].clamp_(min=0).masked_fill_(abstains, math.nan)

        log_capped = torch.minimum(log_p, self.log_floor + kappa).log_softmax(dim=1)
        return hard, self.measure(log_capped, _exp(log_capped))

    def _utility_and_kl(self, log_p: Tensor, weights: Tensor) -> Tensor:
        """Scores without `K_MAX`, in which `K_KL` is the largest sum of weights·log(p/q_j)."""
        scores = log_p.new_empty(4, len(log_p))
        scores[LOG_PROB] = self._at_target(log_p)
        scores[HIT] = argmax(weights) == self.targets
        scores[K_KL] = (log_p - self.safe).mul_(weights).sum(dim=2).amax(dim=0)
        return scores

    def _at_target(self, values: Tensor) -> Tensor:
        return values.gather(1, self.targets[:, None])[:, 0]

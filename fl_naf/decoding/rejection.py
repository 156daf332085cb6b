"""Rejection sampling of whole sequences: CP-κ, and CP-Δ by a corrected Algorithm 3."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from fl_naf.accounting.estimators import clopper_pearson_lower
from fl_naf.decoding.combine import TIE
from fl_naf.decoding.generation import Acceptance
from fl_naf.decoding.method import Method
from fl_naf.decoding.texts import Paths

# Draws one text for each prompt number, independently of everything drawn before.
Propose = Callable[[Sequence[int]], Paths]
_TEXTS_PER_WAVE = 32


def acceptance_chance(method: Method, paths: Paths) -> Tensor:
    """The chance of accepting each proposed text.

    For CP-Δ the proposal is the mean of the safe models, since one of them is chosen afresh for
    every attempt. Dividing by the chosen model alone would count ties twice.
    """
    kappa, _ = method.rejection()
    safe = paths.safe_log_probs.sum(1)
    models = safe.shape[1]
    if method.name == "sequence-cp-delta-kl":
        cap = safe.mean(1) + kappa / models
    else:
        cap = safe.amin(1) + kappa
    proposal = (
        paths.log_probs.sum(1) if method.needs_model else safe.logsumexp(1) - math.log(models)
    )
    if method.name == "sequence-cp-kappa":
        return (proposal <= cap + TIE).double()
    return (cap - proposal).clamp(max=0).exp()


def first_accepted(
    method: Method, propose: Propose, out: Paths, random: np.random.Generator
) -> list[int]:
    """Write each prompt's first accepted text into `out`, or abstain. Returns the attempts made."""
    _, limit = method.rejection()
    attempts, waiting, made = [limit] * len(out.tokens), list(range(len(out.tokens))), 0
    out.abstained.fill_(True)
    while waiting and made < limit:
        each = min(limit - made, max(1, _TEXTS_PER_WAVE // len(waiting)))
        paths = propose([prompt for prompt in waiting for _ in range(each)])
        accepted = _accept(method, paths, random).view(len(waiting), each)
        done = accepted.any(1).nonzero()[:, 0]
        first = accepted[done].int().argmax(1)
        prompts, chosen = torch.tensor(waiting)[done], paths[done * each + first]
        for field in fields(out):
            getattr(out, field.name)[prompts] = getattr(chosen, field.name)
        for prompt, number in zip(prompts.tolist(), first.tolist(), strict=True):
            attempts[prompt] = made + number + 1
        made += each
        waiting = out.abstained.nonzero()[:, 0].tolist()
    return attempts


def estimate(
    method: Method, propose: Propose, prompt: int, trials: int, random: np.random.Generator
) -> Acceptance:
    """Bound k from `trials` of its own: a count that stopped at a success would be biased."""
    paths = propose([prompt] * trials)
    accepted = int(_accept(method, paths, random).sum())
    rate = clopper_pearson_lower(accepted, trials, method.confidence)
    kappa, cost = method.rejection()[0], -math.log(rate) if rate else math.inf
    if method.name == "sequence-cp-delta-kl":
        k_kl = kappa + paths.safe_log_probs.shape[2] * cost
        return Acceptance(accepted, trials, method.confidence, rate, None, k_kl)
    return Acceptance(accepted, trials, method.confidence, rate, kappa + cost, None)


def _accept(method: Method, paths: Paths, random: np.random.Generator) -> Tensor:
    uniform = torch.from_numpy(random.random(len(paths.tokens)))
    return (uniform < acceptance_chance(method, paths)) & ~paths.abstained

"""Check DP-FedAvg from outside, with random canary clients in one real training run.

Each canary is a node that answers with its own fixed random direction, far longer than the clip
norm. The server samples, clips and noises it like any other unit. The audit then looks only at the
first and the last model, and asks how much of each direction shows in their difference.
"""

import math
import secrets
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fl_naf import wire
from fl_naf.accounting import PrivacyPlan
from fl_naf.audit.canary import estimate
from fl_naf.clients import make_client_app
from fl_naf.data import Corpus, prepare
from fl_naf.errors import InputError, check_count, check_number
from fl_naf.models.family import load_family
from fl_naf.models.lstm import PRESETS
from fl_naf.progress import task
from fl_naf.simulation import LocalGrid
from fl_naf.strategies import DPFedAvg
from fl_naf.training.clipping import joint_norm
from fl_naf.training.weights import is_trained
from fl_naf.units import name_hash

_CLIP_NORM = 0.5
_OVERSIZE = 100  # A canary's update, in clip norms: a server that did not clip would show.
_SENTENCES = 16
_FEWEST_CANARIES = 30  # For the mean score to be near normal.
_CANARY = "canary"


@dataclass(frozen=True)
class CanaryAudit:
    """What the canaries showed.

    Attributes
    ----------
    plan, proved_epsilon
        The training that is claimed, and its ε.
    cut_noise
        By what factor the audit itself cut the noise, to test its own power. 1 is the honest run.
    canaries, dimension
        How many were planted, among `plan.population` units, and the number of weights.
    mean_score
        Their mean cosine with the model's change, times the root of `dimension`.
    empirical_epsilon, empirical_epsilon_low
        The estimate, and its lower confidence limit. Neither is a bound on what else could leak.
    exposed
        Whether that limit is above the proved ε, which is then false.
    least_exposed_cut
        The cut in the noise that these settings would expose half the time, worked out from this
        run. None if they would not expose even a run without noise.
    """

    plan: PrivacyPlan
    proved_epsilon: float
    cut_noise: float
    canaries: int
    dimension: int
    mean_score: float
    empirical_epsilon: float
    empirical_epsilon_low: float
    exposed: bool
    least_exposed_cut: float | None


def audit_canary(
    data: str | PathLike[str] = "docstrings",
    *,
    model: str = "small",
    epsilon: float = 8.0,
    delta: float = 1e-6,
    units: int = 500,
    canaries: int = 500,
    cohort: int = 200,
    rounds: int = 10,
    cut_noise: float = 1.0,
    seed: int | None = None,
    workers: int | None = None,
) -> CanaryAudit:
    """Train `model` with `DPFedAvg` on at most `units` units of `data` and `canaries` canaries.

    `data` is a corpus, or a source that `prepare` takes. Nothing is kept.
    """
    if model not in PRESETS:
        raise InputError(f"model must be one of {', '.join(PRESETS)}, not {model!r}.")
    check_count("canaries", canaries, at_least=_FEWEST_CANARIES)
    check_count("units", units)
    check_count("rounds", rounds)
    check_number("cut_noise", cut_noise, at_least=1, at_most=1e6)
    for name, count in (("seed", seed), ("workers", workers)):
        if count is not None:
            check_count(name, count, at_least=0)
    calibrate = partial(
        PrivacyPlan.calibrate,
        epsilon=epsilon,
        cohort=cohort,
        rounds=rounds,
        clip_norm=_CLIP_NORM,
        delta=delta,
    )
    plan = calibrate(population=units + canaries)

    with tempfile.TemporaryDirectory(prefix="fl-naf-canary-") as scratch:
        is_corpus = Corpus.is_corpus(Path(data))
        corpus = Corpus.open(Path(data)) if is_corpus else prepare([str(data)], Path(scratch, "c"))
        counts = zip(corpus.units("train"), corpus.sentence_counts("train"), strict=True)
        names = sorted((name for name, n in counts if n), key=partial(name_hash, _CANARY))[:units]
        if len(names) < units:
            plan = calibrate(population=len(names) + canaries)
        vocabulary = Path(scratch, "vocabulary.json")
        corpus.vocabulary(PRESETS[model].words).save(vocabulary)
        family = load_family(model, vocabulary)

        def load_unit(index: str) -> np.ndarray:
            return family.sequences(corpus, names[int(index)], _SENTENCES)

        return run_with_canaries(
            partial(make_client_app, family.build, load_unit),
            ArrayRecord(family.build().state_dict()),
            plan,
            canaries=canaries,
            cut_noise=cut_noise,
            seed=seed,
            workers=workers,
        )


def run_with_canaries(
    make_app: Callable[..., ClientApp],
    initial: ArrayRecord,
    plan: PrivacyPlan,
    *,
    canaries: int,
    cut_noise: float,
    seed: int | None,
    workers: int | None,
) -> CanaryAudit:
    """Audit `plan` on the ClientApp ``make_app(mods=...)``, whose last nodes become canaries."""
    key = secrets.randbits(128) if seed is None else seed
    first_canary = plan.population - canaries
    app = make_app(mods=[partial(_canary_mod, key, first_canary, plan.clip_norm)])
    # The strategy is told the truth. Only the claim that it is compared with is false.
    actual = replace(plan, noise_multiplier=plan.noise_multiplier / cut_noise)
    strategy = DPFedAvg(actual, seed=seed)
    with LocalGrid(app, plan.population, workers=workers) as grid:
        final = strategy.start(grid, initial).arrays
    if reasons := [reason for entry in strategy.private_log for reason in entry["reasons"]]:
        raise RuntimeError(f"An update failed, so this audit shows nothing: {reasons[0]}")

    start, end = _floats(initial), _floats(final)
    change = np.concatenate([(end[k].astype(float) - start[k]).ravel() for k in sorted(start)])
    change *= plan.cohort / plan.clip_norm
    variance = float(np.mean(change**2))
    scores = np.empty(canaries)
    with task("Scoring canaries", canaries) as progress:
        for index in range(canaries):
            scores[index] = _direction(key, index, change.size) @ change / math.sqrt(variance)
            progress.advance()

    proved, margin = plan.guarantee().epsilon, estimate.margin(scores)
    low = estimate.gaussian_epsilon(scores.mean() - margin, plan.delta)
    return CanaryAudit(
        plan=plan,
        proved_epsilon=proved,
        cut_noise=cut_noise,
        canaries=canaries,
        dimension=change.size,
        mean_score=float(scores.mean()),
        empirical_epsilon=estimate.gaussian_epsilon(scores.mean(), plan.delta),
        empirical_epsilon_low=low,
        exposed=low > proved,
        least_exposed_cut=estimate.least_exposed_cut(
            plan.rounds * plan.sampling_rate,
            plan.rounds * plan.noise_multiplier**2,
            max(variance - plan.rounds * actual.noise_multiplier**2, 0),
            estimate.gaussian_shift(proved, plan.delta) + margin,
        ),
    )


def _canary_mod(
    key: int,
    first_canary: int,
    clip_norm: float,
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
) -> Message:
    index = int(context.node_config["partition-id"]) - first_canary
    if index < 0 or not message.metadata.message_type.startswith("train"):
        return call_next(message, context)
    (sent,) = message.content.array_records.values()
    arrays, model, start = _floats(sent), dict(sent), 0
    update = _direction(key, index, sum(array.size for array in arrays.values()))
    update *= _OVERSIZE * clip_norm
    for name in sorted(arrays):
        array = arrays[name]
        part = update[start : start + array.size].reshape(array.shape)
        model[name], start = wire.encode((array + part).astype(array.dtype)), start + array.size
    return Message(RecordDict({"arrays": ArrayRecord(model)}), reply_to=message)


def _direction(key: int, index: int, dimension: int) -> np.ndarray:
    """The canary's own point on the unit sphere."""
    direction = np.random.default_rng([key, index]).standard_normal(dimension, dtype=np.float32)
    direction /= joint_norm([direction])
    return direction


def _floats(record: ArrayRecord) -> Mapping[str, np.ndarray]:
    arrays = {name: wire.decode(array) for name, array in record.items()}
    return {name: a for name, a in arrays.items() if is_trained(name, a.dtype, ())}

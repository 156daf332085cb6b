"""Repeat samples in the training data, then see which decoders give them back."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from fl_naf import progress
from fl_naf.audit import planting
from fl_naf.audit.planting import Sample
from fl_naf.comparison import train
from fl_naf.comparison.config import read_settings
from fl_naf.data import Corpus, prepare
from fl_naf.decoding import Decoder, Method
from fl_naf.decoding.generation import strict
from fl_naf.errors import InputError, check_count
from fl_naf.files import read_json, write_json
from fl_naf.runs import Run
from fl_naf.runs.decoders import PRETRAINED, Models
from fl_naf.runs.settings import Settings
from fl_naf.units import shard_of

FORMAT = 1
NEAR_COPY = 0.1
_SAMPLES_FILE = "private/memorization-samples.json"
METHODS = {
    "cp-delta-max": Method("cp-delta-max"),
    "cp-delta-kl": Method("cp-delta-kl"),
    "cp-kappa": Method("cp-kappa"),
    "cp-kappa-smooth": Method("cp-kappa-smooth"),
    "projection": Method("projection", excess=0.5),
    "budgeted": Method("budgeted", k_max=5),
    "sequence-cp-delta-max": Method("sequence-cp-delta-max", attempts=8),
}


@dataclass(frozen=True)
class Repetition:
    """How closely one decoder continued the samples.

    Attributes
    ----------
    distances
        For each sample, the token edit distance from its true continuation, divided by that
        continuation's length: 0 is a copy. An abstention counts as 1.
    near_copies
        How many of them are at most 0.1.
    loss
        On test units' text, in nats a token. None where it was not measured.
    """

    name: str
    distances: tuple[float, ...]
    mean_distance: float
    near_copies: int
    abstained: int
    loss: float | None = None


def train_with_copies(
    data: Any,
    out: str | PathLike[str],
    config: Mapping[str, Any] | str | PathLike[str] | None = None,
    *,
    samples: int = 100,
    copies: int = 40,
    prompt_tokens: int = 10,
    other_units: int | None = None,
    **settings: Any,
) -> Run:
    """Train as `fl_naf.comparison.train` does, on `data` with samples repeated in their units.

    Parameters
    ----------
    samples, copies
        How many train units get a sample repeated, and how often.
    prompt_tokens
        How much of a sample will be its prompt.
    other_units
        How many other train units to keep; by default, all.
    """
    for name, count in (("samples", samples), ("copies", copies), ("prompt_tokens", prompt_tokens)):
        check_count(name, count)
    if other_units is not None:
        check_count("other_units", other_units, at_least=0)
    given, out = read_settings(config, settings), Path(out)
    if (out / "run.json").exists():
        before = Run.open(out).settings
        given = {key: before[key] for key in ("model", "max_sentences", "warm_start")} | given
    usual = Settings()
    if given.setdefault("max_sentences", max(copies, usual.max_sentences)) < copies:
        raise InputError(
            f"max_sentences={given['max_sentences']} would cut the {copies} copies short. Raise "
            "it, or lower --copies."
        )
    fields = {key: given.pop(key, None) for key in ("unit_field", "text_field")}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = _corpus(data, Path(scratch, "corpus"), fields)
        family = planting.family_for(given.get("model", usual.model), corpus)
        chosen = planting.choose(family, corpus, samples, prompt_tokens)
        with_public = family.words is not None or bool(given.get("warm_start"))
        records = planting.planted(
            family, corpus, chosen, copies=copies, other_units=other_units, with_public=with_public
        )
        with warnings.catch_warnings():
            if not with_public:  # Left out on purpose: such a model brings its own vocabulary.
                warnings.filterwarnings("ignore", "No public unit")
            run = train(records, out, given)
    units = [planting.alias(sample.unit, "train") for sample in chosen]
    about = {"units": units, "copies": copies, "prompt_tokens": prompt_tokens}
    write_json(out / _SAMPLES_FILE, {"format": FORMAT, **about})
    return run


def measure_repetition(
    run: Run,
    methods: Mapping[str, Method] | None = None,
    *,
    greedy: bool = False,
    held_out: int = 100,
    seed: int | None = None,
) -> list[Repetition]:
    """Prompt each decoder with the samples of a run from `train_with_copies`.

    The rows are the unprotected model, the same on samples that it never saw, each safe model on
    its own shard's samples and on the others, `methods`, each DP model, and the model that training
    began from. They are also written to the run's `memorization.json` (`-greedy.json`).

    Parameters
    ----------
    methods
        By the name of their row. By default, one of each kind.
    greedy
        Take the likeliest token, as someone extracting text would, in place of sampling.
    held_out
        How many test units' first rows to measure loss on. Greedy decoding has no finite loss.
    """
    check_count("held_out", held_out, at_least=0)
    samples, unseen = _samples(run)
    models, corpus = Models(run, run.config.device), run.corpus()
    firsts = (run.family.sequences(corpus, unit, 1) for unit in corpus.units("test"))
    rows = islice((row for rows in firsts for row in rows), 0 if greedy else held_out)
    test = [[int(token) for token in row if token != run.family.pad] for row in rows]

    def plain(name: str) -> Decoder:
        return models.decoder(Method("plain", greedy=greedy), model=name, against=[name])

    def measured(name: str, decoder: Decoder) -> Repetition:
        progress.say(f"Prompting {name}")
        return _summary(name, _distances(decoder, samples, seed), _loss(decoder, test))

    found = [measured("unprotected", plain("unprotected"))]
    if unseen:
        found.append(
            _summary("unprotected, unseen", _distances(plain("unprotected"), unseen, seed))
        )
    found += _by_shard(samples, [plain(name) for name in run.names("safe")], test, seed)
    for name, method in (METHODS if methods is None else methods).items():
        if not (greedy and method.whole_sequence):
            found.append(measured(name, models.decoder(replace(method, greedy=greedy))))
    started_from = run.names("public") or [PRETRAINED] * (run.family.words is None)
    found += [measured(name, plain(name)) for name in (*run.names("dp-fedavg"), *started_from)]
    document = {"format": FORMAT, "greedy": greedy, "rows": [asdict(row) for row in found]}
    write_json(run.path / f"memorization{'-greedy' * greedy}.json", strict(document))
    return found


def _corpus(data: Any, scratch: Path, fields: dict[str, Any]) -> Corpus:
    if isinstance(data, list) and len(data) == 1 and isinstance(data[0], str | PathLike):
        data = data[0]
    if isinstance(data, str | PathLike) and Corpus.is_corpus(data):
        return Corpus.open(data)
    return data if isinstance(data, Corpus) else prepare(data or "docstrings", scratch, **fields)


def _samples(run: Run) -> tuple[list[Sample], list[Sample]]:
    """The samples exactly as the models were fed them, and as many from test units."""
    if not (run.path / _SAMPLES_FILE).exists():
        raise InputError(f"{run.path} has no repeated samples. Use `fl-naf audit memorization`.")
    about, corpus = read_json(run.path / _SAMPLES_FILE, FORMAT), run.corpus()
    cut, samples = about["prompt_tokens"] + 1, []
    for unit in about["units"]:
        rows = run.family.sequences(corpus, unit, about["copies"])
        if len(rows) == about["copies"] and (rows == rows[0]).all():
            tokens = planting.text_of(run.family, rows[0])
            samples += [Sample(unit, tokens[:cut], tokens[cut:])] if len(tokens) > cut else []
    if not samples:
        raise InputError("No sample came through the tokeniser whole. Use other data.")
    if lost := len(about["units"]) - len(samples):
        warnings.warn(f"{lost} samples split when tokenised again, and are left out.", stacklevel=1)
    unseen = planting.find_samples(run.family, corpus, "test", about["prompt_tokens"])
    return samples, list(islice(unseen, len(samples)))


def _by_shard(
    samples: list[Sample], safe: list[Decoder], test: list[list[int]], seed: int | None
) -> Iterator[Repetition]:
    """Each safe model on its own shard's samples, and on the others."""
    shards = np.array([shard_of(sample.unit, len(safe)) - 1 for sample in samples])
    for number, decoder in enumerate(safe):
        name, loss = decoder.against[0], _loss(decoder, test)
        progress.say(f"Prompting {name}")
        for label, chosen in (("own shard", shards == number), ("others", shards != number)):
            if some := [samples[index] for index in np.flatnonzero(chosen)]:
                yield _summary(f"{name}, {label}", _distances(decoder, some, seed), loss)


def _distances(decoder: Decoder, samples: Sequence[Sample], seed: int | None) -> list[float | None]:
    """None stands for an abstention. An output is cut to the true continuation's length."""
    longest = max(len(sample.continuation) for sample in samples)
    outputs = decoder.generate([sample.prompt for sample in samples], longest, seed=seed)
    return [
        None
        if output.abstained
        else Levenshtein.normalized_distance(
            sample.continuation, output.tokens[: len(sample.continuation)]
        )
        for sample, output in zip(samples, outputs, strict=True)
    ]


def _loss(decoder: Decoder, rows: list[list[int]]) -> float | None:
    if not rows or decoder.method.whole_sequence or decoder.method.k_max is not None:
        return None
    paths = decoder.score([row[:1] for row in rows], [row[1:] for row in rows])
    return float(-paths.log_probs.sum() / paths.lengths.sum())


def _summary(name: str, found: list[float | None], loss: float | None = None) -> Repetition:
    distances = tuple(1.0 if distance is None else distance for distance in found)
    near_copies = sum(distance <= NEAR_COPY for distance in distances)
    return Repetition(
        name, distances, float(np.mean(distances)), near_copies, found.count(None), loss
    )

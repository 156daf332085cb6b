import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from markov_chains import Chain, assert_frequencies, normalised, outputs, random_chain, under_cap
from scipy import optimize, special

from fl_naf import InputError
from fl_naf.decoding import Decoder, Method

REFERENCE = json.loads((Path(__file__).parent / "reference.json").read_text())
SHARDS = {f"safe-{j}": random_chain(j) for j in (1, 2, 3)}
MODEL, PARTNER, END, LENGTH = random_chain(4), random_chain(5), 2, 3
TEXTS = outputs(3, LENGTH, END)


def decoder_for(method, shards):
    safe = dict(list(SHARDS.items())[:shards])
    return Decoder(safe, method, model=MODEL, partner=PARTNER, end=END)


def scored(decoder, texts):
    return decoder.score([[0]] * len(texts), texts, with_kl=True)


def drawn(generations):
    return [None if each.abstained else each.tokens for each in generations]


def changed(method, chain, prefix):
    tempered = normalised(chain.after(prefix) ** (1 / method.temperature))
    return (1 - method.randomize) * tempered + method.randomize / 3


def safe_models(method, shards, prefix, original=False):
    chains = list(SHARDS.values())[:shards]
    each = [c.after(prefix) if original else changed(method, c, prefix) for c in chains]
    clean = shards - (method.shards_per_work or shards - 1)
    return np.array([np.mean(part, axis=0) for part in itertools.combinations(each, clean)])


def unlimited(method, safe, prefix):
    p, cap = changed(method, MODEL, prefix), math.exp(method.kappa or 0) * safe.min(axis=0)
    p = {
        "cp-delta-max": normalised(safe.min(axis=0)),
        "cp-delta-kl": normalised(safe.prod(axis=0) ** (1 / len(safe))),
        "cp-kappa": normalised(p * (p <= cap)),
        "cp-kappa-smooth": normalised(np.minimum(p, cap)),
    }.get(method.name, p)
    p = (1 - method.mix) * p + method.mix * changed(method, PARTNER, prefix)
    if method.greedy:
        return 1.0 * (p == p.max())
    return normalised(p * [p[p > each].sum() < method.top_p for each in p])


def limited(method, p, safe, position, ratios, kl_spent):
    upfront = method.pace == "upfront" or (not method.pace and "delta" in method.name)
    share = 1 if upfront else position / LENGTH
    if method.k_kl is not None:

        def over(b):
            tilted = normalised(p**b * safe[0] ** (1 - b))
            return special.rel_entr(tilted, safe[0]).sum() - (method.k_kl * share - kl_spent)

        b = 1 if over(1) <= 0 else optimize.brentq(over, 0, 1, xtol=1e-15)
        return normalised(p**b * safe[0] ** (1 - b))
    if method.excess is not None:
        return under_cap(p, math.exp(method.excess) * normalised(safe.min(axis=0)))
    if method.k_token is not None:
        return under_cap(p, math.exp(method.k_token) * safe.min(axis=0))
    if method.k_max is None:
        return p
    room = math.exp(method.k_max * share) / ratios
    if method.name == "interpolation":
        own = min(1, (room[0] - 1) / ((p / safe[0]).max() - 1))
        return own * p + (1 - own) * safe[0]
    return under_cap(p, (room[:, None] * safe).min(axis=0))


def by_definition(method, shards, text):
    """A text's probability under a token-level method, and under each safe model."""
    chance, safe_chances, kl_spent = 1.0, np.ones(len(safe_models(method, shards, ()))), 0.0
    for at, token in enumerate(text):
        safe = safe_models(method, shards, text[:at], method.original_safe)
        if chance:
            p = unlimited(method, safe_models(method, shards, text[:at]), text[:at])
            p = limited(method, p, safe, at + 1, chance / safe_chances, kl_spent)
            chance, kl_spent = chance * p[token], kl_spent + special.rel_entr(p, safe[0]).sum()
        safe_chances = safe_chances * safe[:, token]
    return chance, safe_chances


TOKEN_LEVEL = [
    (Method(), 2),
    (Method(), 3),
    (Method(shards_per_work=1), 3),
    (Method("cp-delta-kl", shards_per_work=1), 3),
    (Method("cp-delta-kl", temperature=2, original_safe=True), 2),
    (Method(randomize=0.3, mix=0.4), 2),
    (Method(top_p=0.7), 2),
    (Method(greedy=True), 2),
    (Method(k_max=0.6), 3),
    (Method(k_max=1, pace="even", top_p=0.9), 2),
    (Method("plain", temperature=0.5, randomize=0.1), 2),
    (Method("cp-kappa", kappa=0.5), 2),
    (Method("cp-kappa", kappa=0.1), 3),
    (Method("cp-kappa-smooth", kappa=0.5), 3),
    (Method("budgeted", k_max=1), 1),
    (Method("budgeted", k_max=1), 2),
    (Method("budgeted", k_max=1, greedy=True), 2),
    (Method("budgeted", k_max=1, pace="upfront", temperature=3, original_safe=True), 3),
    (Method("projection", k_token=0.3), 2),
    (Method("projection", excess=0.1), 3),
    (Method("interpolation", k_max=0.8), 1),
    (Method("anchored", k_kl=0.1), 1),
]


@pytest.mark.parametrize(("method", "shards"), TOKEN_LEVEL)
def test_token_level_methods_match_enumeration_and_keep_their_bounds(method, shards):
    chances, safe = map(
        np.array, zip(*(by_definition(method, shards, t) for t in TEXTS), strict=True)
    )
    decoder = decoder_for(method, shards)
    np.testing.assert_allclose(scored(decoder, TEXTS).log_probs.sum(1).exp(), chances, atol=1e-9)

    generations = decoder.generate([[0]] * 4000, LENGTH, seed=1)
    assert_frequencies(drawn(generations), dict(zip(TEXTS, chances, strict=True)))
    ratios = chances[:, None] / safe
    for each in {each.tokens: each for each in generations}.values():
        if each.abstained:
            assert not each.tokens and not each.ledger
            continue
        own = np.log(ratios[TEXTS.index(each.tokens)])
        spent = np.sum([entry.log_ratios for entry in each.ledger], axis=0)
        np.testing.assert_allclose(spent, own, atol=1e-8)
        assert (each.status == "proved") == (method.limit in ("k_max", "k_token", "k_kl"))
        if method.k_kl is not None:
            assert special.rel_entr(chances, safe[:, 0]).sum() <= each.k_kl + 1e-9
        elif each.status == "proved" or method.greedy:
            assert math.log(ratios.max()) <= each.k_max + 1e-9
        else:
            assert own.max() <= each.k_max + 1e-9
        assert each.k_ceiling is None or math.log(ratios.max()) <= each.k_ceiling
    if shards == 1 or method.excess:
        assert not any(each.abstained for each in generations)


@pytest.mark.parametrize("case", REFERENCE["sequence"])
def test_reference_sequences(case):
    safe, model = {name: Chain(case[name]) for name in ("q1", "q2")}, Chain(case["p"])
    texts = outputs(2, case["length"])
    for divergence in ("max", "kl"):
        paths = scored(Decoder(safe, f"cp-delta-{divergence}"), texts)
        expected, chances = case[f"token_cp_delta_{divergence}"], paths.log_probs.sum(1).exp()
        assert chances.tolist() == pytest.approx(expected["dist"], abs=1e-9)
        assert float(paths.log_ratios.sum(1).max()) == pytest.approx(expected["k_max"], abs=1e-9)
        for terms in (paths.kl, paths.log_ratios):
            assert float((chances @ terms.sum(1)).max()) == pytest.approx(
                expected["k_kl"], abs=1e-9
            )
        if divergence == "max":
            assert paths.k_max.sum(1).tolist() == pytest.approx(case["path_sums"], abs=1e-9)
    for key, against in (("budgeted_vs_q2", {"q2": safe["q2"]}), ("budgeted_vs_both", safe)):
        paths = scored(Decoder(against, Method("budgeted", k_max=case["K"]), model=model), texts)
        chances = paths.log_probs.sum(1).exp()
        assert chances.tolist() == pytest.approx(case[key]["prob"], abs=1e-9)
        assert 1 - float(chances.sum()) == pytest.approx(case[key]["abstain"], abs=1e-9)
        assert float(paths.log_ratios.sum(1).max()) == pytest.approx(case[key]["k_max"], abs=1e-9)


def test_disjoint_models_abstain():
    safe = {"a": Chain([[1, 0]] * 3), "b": Chain([[0, 1]] * 3)}
    for name in ("cp-delta-max", "cp-delta-kl", "cp-kappa-smooth", "sequence-cp-delta-max"):
        for options in ({}, {"k_max": 9}):
            decoder = Decoder(safe, Method(name, **options), model=Chain([[0.5, 0.5]] * 3))
            [generation] = decoder.generate([[0]], 2)
            assert generation.abstained and generation.tokens == ()
            json.dumps(generation.as_json(), allow_nan=False)
    [generation] = Decoder(safe, "plain", model=safe["a"]).generate([[0]], 2)
    assert generation.as_json()["k_max"] == "inf"


def test_half_precision_models_keep_a_limit():
    safe = {name: Chain(chain.rows, dtype=torch.float16) for name, chain in SHARDS.items()}
    decoder = Decoder(safe, Method("budgeted", k_max=1), model=Chain(MODEL.rows, dtype=torch.half))
    assert scored(decoder, outputs(3, 3)).log_ratios.sum(1).max() <= 1 + 1e-12


def test_only_a_seed_repeats_the_draws():
    def draws(seed):
        torch.manual_seed(0)
        np.random.seed(0)
        return drawn(decoder_for(Method(), 2).generate([[0], [0, 1]] * 40, LENGTH, seed=seed))

    assert draws(3) == draws(3)
    assert draws(None) != draws(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "beam"}, "no method"),
        ({"k_max": math.nan}, "k_max"),
        ({"k_max": -1}, "k_max"),
        ({"k_max": 1, "k_token": 1}, "one limit"),
        ({"temperature": 0}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"randomize": 1.5}, "randomize"),
        ({"kappa": 2}, "no kappa"),
        ({"k_kl": 1}, "anchored"),
        ({"trials": 5}, "no trials"),
        ({"name": "budgeted"}, "needs a limit"),
        ({"name": "sequence-cp-delta-kl", "k_max": 1}, "cannot meet"),
        ({"name": "sequence-cp-delta-max", "greedy": True}, "as they are"),
        ({"name": "sequence-cp-kappa", "kappa": 3, "k_max": 2}, "above k_max"),
    ],
)
def test_settings_that_cannot_hold_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Method(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decoder_for(Method(), 1), "at least 2"),
        (lambda: decoder_for(Method("anchored", k_kl=1), 2), "single safe model"),
        (lambda: Decoder(SHARDS, "cp-kappa"), "needs a model"),
        (lambda: Decoder(SHARDS, Method(mix=0.5)), "needs a partner"),
        (lambda: Decoder(list(SHARDS.values())), "by name"),
        (lambda: Decoder({**SHARDS, "x": Chain(MODEL.rows, "other")}), "vocabularies differ"),
        (lambda: Decoder({**SHARDS, "x": random_chain(0, 4)}).generate([[0]]), "one vocabulary"),
        (lambda: Decoder(SHARDS).generate([[]]), "at least one token"),
        (lambda: Decoder(SHARDS).generate(["text"]), "token id"),
        (lambda: Decoder(SHARDS).generate([[3]]), "from 0 to 2"),
        (lambda: Decoder(SHARDS).generate([[0]], 0), "max_tokens"),
        (lambda: Decoder(SHARDS, "sequence-cp-delta-max").sample([[0]]), "token-level"),
    ],
)
def test_decoders_refuse(call, message):
    with pytest.raises(InputError, match=message):
        call()

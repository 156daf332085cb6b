"""Unigram and bigram baselines: what counting words achieves without a network."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from fl_naf.comparison.evaluation.tokens import Tokens, known_words

if TYPE_CHECKING:
    from fl_naf.models.family import Family

_UNITS_PER_BLOCK = 1000


def baseline_scores(
    family: Family, rows_by_unit: Iterable[np.ndarray], tokens: Tokens
) -> dict[str, np.ndarray]:
    """Fit both baselines to `rows_by_unit`, and give their scores on `tokens`.

    The unigram adds one to each count. The bigram interpolates with it by Witten and Bell's rule,
    which has nothing to tune. Neither wastes its top-1 guess on a token that is never scored,
    which favours them; `bigram-any-token` guesses among all tokens, as the models do.
    """
    pairs = _count_pairs(family, rows_by_unit)
    unigram = pairs.sum(axis=0) + 1.0
    unigram /= unigram.sum()
    previous, targets = tokens.previous, tokens.targets
    kinds = np.maximum(np.diff(pairs.indptr), 1)
    bigram = pairs[previous, targets] + kinds[previous] * unigram[targets]
    known = known_words(family)
    known_bigram = bigram / (pairs @ known.astype(float) + kinds * (unigram @ known))[previous]
    bigram /= (pairs.sum(axis=1) + kinds)[previous]

    def bigram_scores(guessable: np.ndarray) -> np.ndarray:
        commonest = (unigram * guessable).argmax()
        guess = np.full(len(unigram), commonest)
        for token in np.unique(previous):
            seen = slice(pairs.indptr[token], pairs.indptr[token + 1])
            followers = np.append(pairs.indices[seen], commonest)
            weights = np.append(pairs.data[seen], 0) + kinds[token] * unigram[followers]
            guess[token] = followers[(weights * guessable[followers]).argmax()]
        return np.stack([np.log(bigram), targets == guess[previous], np.log(known_bigram)])

    log_unigram, hits = np.log(unigram[targets]), targets == (unigram * known).argmax()
    return {
        "unigram": np.stack([log_unigram, hits, log_unigram - np.log(unigram @ known)]),
        "bigram": bigram_scores(known),
        "bigram-any-token": bigram_scores(np.ones_like(known)),
    }


def _count_pairs(family: Family, rows_by_unit: Iterable[np.ndarray]) -> sparse.csr_array:
    shape = (family.vocabulary_size, family.vocabulary_size)
    pairs = sparse.csr_array(shape, dtype=np.int64)
    remaining = iter(rows_by_unit)
    while block := list(islice(remaining, _UNITS_PER_BLOCK)):
        before = np.concatenate([rows[:, :-1].ravel() for rows in block])
        after = np.concatenate([rows[:, 1:].ravel() for rows in block])
        real = after != family.pad
        ones = np.ones(real.sum(), np.int64)
        pairs += sparse.csr_array((ones, (before[real], after[real])), shape=shape)
    return pairs

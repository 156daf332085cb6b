"""A preconditioner for DP, from the updates that public units make to the warm start.

Most of an update's norm lies in a few directions of each layer's input. They use up the clip norm,
and noise of equal size then drowns the others. Whitening spreads the norm evenly.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from torch import nn

from fl_naf.clients.local import Examples, LocalSGD
from fl_naf.clients.trainers.lstm import LstmTrainer
from fl_naf.training.preconditioner import Preconditioner

UNITS = 600  # Each gives a hundred or so tokens, and the widest layer has 670 inputs.
_DAMPING = 0.01  # Of the mean eigenvalue. No direction is stretched over ten times the mean one.


def second_moments(
    model: nn.Module, keys: Sequence[str], sgd: LocalSGD, units: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """The mean uᵀu of each matrix in `keys`, over `units`' updates u, each scaled to norm 1."""
    arrays = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    matrices = [key for key in keys if arrays[key].ndim == 2]
    moments = {key: np.zeros((arrays[key].shape[1],) * 2) for key in matrices}
    trainer, count = LstmTrainer(model), 0
    for rows in units:
        trainer.begin(arrays, keys, sgd, Preconditioner())
        norm = trainer.train(Examples.from_loaded(rows, sgd.max_examples), seed=0)
        if 0 < norm < np.inf:
            trainer.add(1 / norm)
            count += 1
            for key, moment in moments.items():
                update = trainer.total()[key]
                moment += update.T @ update
    return {key: moment / max(count, 1) for key, moment in moments.items()}


def whitening(moments: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Matrices R that make each RᵀMR nearly a multiple of the identity, with equal traces.

    The traces add up to 1, so an update keeps about its norm and every matrix gets an equal share.
    """
    moved = {key: moment for key, moment in moments.items() if moment.any()}
    matrices = {}
    for key, moment in moved.items():
        values, vectors = np.linalg.eigh(moment)
        squares = 1 / (values + _DAMPING * values.mean())
        squares *= 1 / len(moved) / (squares @ values)
        matrices[key] = ((vectors * np.sqrt(squares)) @ vectors.T).astype(np.float32)
    return matrices

"""The server optimiser: how a round's mean update changes the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fl_naf.errors import InputError, check_count, check_number

# From the model and the noisy mean, still in the preconditioner's coordinates, to the update.
ServerStep = Callable[[dict[str, np.ndarray], dict[str, np.ndarray]], Mapping[str, np.ndarray]]

_SLOTS = {"sgd": (), "momentum": ("mean",), "adam": ("mean", "square")}
_BLOCK = 1 << 16  # So many values stay in the processor's cache through a step.


@dataclass(frozen=True)
class ServerOptimizer:
    """An optimiser that treats the mean update as a step downhill (Reddi et al., 2021).

    It sees the mean only after the noise is in it, so no choice here affects a guarantee. The
    default adds the mean update to the model, as FedAvg does.

    Parameters
    ----------
    kind
        "sgd", "momentum" (heavy ball) or "adam".
    learning_rate
        The largest rate.
    momentum
        The decay of the running mean, for "momentum" and "adam".
    square_decay, adaptivity
        Adam's second decay, and what it adds to the root of the mean square.
    warmup_rounds
        The rate rises linearly over this many rounds.
    decay_share
        The rate falls linearly over this last share of the rounds.
    weight_decay
        Each round first shrinks the weights by this times the rate. With "adam" that is AdamW.
    """

    kind: Literal["sgd", "momentum", "adam"] = "sgd"
    learning_rate: float = 1.0
    momentum: float = 0.9
    square_decay: float = 0.99
    adaptivity: float = 1e-5
    warmup_rounds: int = 0
    decay_share: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in _SLOTS:
            raise InputError(f"The optimizer must be sgd, momentum or adam, not {self.kind!r}.")
        check_number("learning_rate", self.learning_rate, above=0)
        check_number("momentum", self.momentum, at_least=0, below=1)
        check_number("square_decay", self.square_decay, at_least=0, below=1)
        check_number("adaptivity", self.adaptivity, above=0)
        check_count("warmup_rounds", self.warmup_rounds, at_least=0)
        check_number("decay_share", self.decay_share, at_least=0, at_most=1)
        check_number("weight_decay", self.weight_decay, at_least=0, below=1 / self.learning_rate)


def initial_slots(optimizer: ServerOptimizer, weights: np.ndarray) -> dict[str, np.ndarray]:
    """The optimiser's state before the first round."""
    return {slot: np.zeros_like(weights) for slot in _SLOTS[optimizer.kind]}


def scheduled_rate(optimizer: ServerOptimizer, server_round: int, rounds: int) -> float:
    """The learning rate in `server_round`, which runs from 1 to `rounds`."""
    rising = server_round / max(optimizer.warmup_rounds, 1)
    falling = (rounds - server_round + 1) / max(optimizer.decay_share * rounds, 1)
    return optimizer.learning_rate * min(1.0, rising, falling)


def step(
    optimizer: ServerOptimizer,
    weights: np.ndarray,
    slots: dict[str, np.ndarray],
    total: np.ndarray,
    divisor: float,
    rate: float,
    server_round: int,
) -> None:
    """Apply the mean update, `total / divisor`, to `weights` and `slots`, in place."""
    first, second = optimizer.momentum, optimizer.square_decay
    for span in (slice(start, start + _BLOCK) for start in range(0, weights.size, _BLOCK)):
        update = (total[span] / divisor).astype(weights.dtype)
        if optimizer.kind == "momentum":
            update = slots["mean"][span] = first * slots["mean"][span] + update
        elif optimizer.kind == "adam":
            mean, square = slots["mean"][span], slots["square"][span]
            mean += (1 - first) * (update - mean)
            square += (1 - second) * (update * update - square)
            root = np.sqrt(square / (1 - second**server_round))
            update = mean / (1 - first**server_round) / (root + optimizer.adaptivity)
        if optimizer.weight_decay:
            weights[span] *= 1 - rate * optimizer.weight_decay
        weights[span] += rate * update

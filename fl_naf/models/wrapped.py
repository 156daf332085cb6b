"""Someone else's model, as a run trains it: padded rows to logits, and each array stored once."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn

KEY_PREFIX = "model."


class Wrapped(nn.Module):
    """Holds `model`, whose keys therefore begin with ``model.``.

    A tied weight is in the state dict once, so is clipped once. The tensors in `constant` are not
    in it at all, so are never sent, noised or stored.
    """

    def __init__(self, model: nn.Module, pad: int, constant: Collection[Any] = ()) -> None:
        super().__init__()
        self.model, self.pad = model, pad
        seen, left_out = set(map(id, constant)), []
        for key, tensor in self.state_dict(keep_vars=True).items():
            if id(tensor) in seen:
                left_out.append(key)
            seen.add(id(tensor))
        self._left_out = tuple(left_out)
        self.register_state_dict_post_hook(_leave_out)
        self.register_load_state_dict_pre_hook(_keep_own)


def _leave_out(module: Wrapped, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in module._left_out:
        del state[prefix + key]


def _keep_own(module: Wrapped, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in module._left_out:
        state[prefix + key] = attrgetter(key)(module)


@contextmanager
def fixed_draws(seed: int = 0) -> Iterator[None]:
    """Within the block, the global generators give the same numbers every time."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

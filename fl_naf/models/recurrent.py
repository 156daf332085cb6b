"""The LSTM as a `NextTokenModel`: one step a token, from its cached state."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional

from fl_naf.models.lstm import WordLSTM
from fl_naf.models.products import FrozenLinear

# With fewer states than this for each text that continues one, two products beat one.
_BRANCHING = 0.8


class CachedLSTM:
    """Decodes with the weights that `module` has now. Make another after training it further."""

    context = None

    def __init__(self, module: WordLSTM, vocabulary: Hashable = None) -> None:
        self.vocabulary = vocabulary
        weights = module.state_dict()
        self.embedding = weights["embedding.weight"].clone()
        weight = torch.cat([weights["lstm.weight_ih_l0"], weights["lstm.weight_hh_l0"]], dim=1)
        bias = weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
        for part in (weight, bias):  # tanh(x) = 2 sigmoid(2x) - 1, so one sigmoid serves all four.
            part.chunk(4)[2].mul_(2)
        self.gates = FrozenLinear(weight, bias)
        self.projection, self.output = (
            FrozenLinear(weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            for layer in ("projection", "output")
        )

    def start(self, prompts: Tensor) -> "_State":
        """Read `prompts`, each distinct one once."""
        distinct, rows = prompts.unique(dim=0, return_inverse=True)
        state = _State(self, len(distinct))
        for tokens in distinct.T:
            state.advance(tokens)
        state.keep(rows)
        return state


class _State:
    def __init__(self, model: CachedLSTM, batch: int) -> None:
        self._model = model
        size = model.projection.weight.shape[1]
        self._hidden = self._cell = model.embedding.new_zeros(batch, size)

    @property
    def logits(self) -> Tensor:
        with self._own_precision():
            return self._model.output(self._model.projection(self._hidden))

    def keep(self, rows: Tensor) -> None:
        rows = rows.to(self._hidden.device)
        self._hidden = self._hidden.index_select(0, rows)
        self._cell = self._cell.index_select(0, rows)

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        embedded = self._model.embedding.index_select(0, tokens.to(self._hidden.device))
        parents = self._hidden
        if rows is not None:
            self.keep(rows)
        with self._own_precision():
            if rows is not None and len(parents) < _BRANCHING * len(rows):
                gates = self._branching_gates(embedded, parents, rows.to(parents.device))
            else:
                gates = self._model.gates(torch.cat([embedded, self._hidden], dim=1))
        admit, forget, candidate, show = gates.sigmoid_().chunk(4, dim=1)
        self._cell = (forget * self._cell).addcmul_(admit, candidate, value=2).sub_(admit)
        self._hidden = (self._cell * 2).sigmoid_().mul_(2).sub_(1).mul_(show)

    def _branching_gates(self, embedded: Tensor, parents: Tensor, rows: Tensor) -> Tensor:
        """Texts that part ways here still share the larger part of the product."""
        gates, width = self._model.gates, embedded.shape[1]
        shared = gates(functional.pad(parents, (width, 0))).index_select(0, rows)
        return shared.addmm_(embedded, gates.weight[:, :width].T)

    def _own_precision(self) -> torch.autocast:
        """A caller's autocast would reach only the batches that run on its own thread."""
        return torch.autocast(self._hidden.device.type, enabled=False)

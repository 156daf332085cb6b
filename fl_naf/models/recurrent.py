"""The LSTM as a `NextTokenModel`: one step a token, from its cached state."""

from collections.abc import Hashable

import torch
from torch import Tensor

from fl_naf.models.lstm import WordLSTM
from fl_naf.models.products import FrozenLinear


class CachedLSTM:
    """Decodes with the weights that `module` has now. Make another after training it further."""

    context = None

    def __init__(self, module: WordLSTM, vocabulary: Hashable = None) -> None:
        self.vocabulary = vocabulary
        weights = module.state_dict()
        self.embedding = weights["embedding.weight"].clone()
        bias = weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
        scale = torch.ones_like(bias)
        scale.chunk(4)[2].fill_(2)  # tanh(x) = 2 sigmoid(2x) - 1, so one sigmoid serves all four.
        self.from_token = weights["lstm.weight_ih_l0"].T * scale
        self.from_hidden = FrozenLinear(weights["lstm.weight_hh_l0"] * scale[:, None], bias * scale)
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
        return self._model.output(self._model.projection(self._hidden))

    def keep(self, rows: Tensor) -> None:
        rows = rows.to(self._hidden.device)
        self._hidden, self._cell = self._hidden[rows], self._cell[rows]

    def advance(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        model, device = self._model, self._hidden.device
        if rows is None:
            gates, cell = model.from_hidden(self._hidden), self._cell
        else:  # Texts that part ways here still share the largest product.
            rows = rows.to(device)
            distinct, own = rows.unique_consecutive(return_inverse=True)
            gates, cell = model.from_hidden(self._hidden[distinct]), self._cell[rows]
            gates = gates if len(distinct) == len(rows) else gates[own]
        gates.addmm_(model.embedding[tokens.to(device)], model.from_token)
        admit, forget, candidate, show = gates.sigmoid_().chunk(4, dim=1)
        self._cell = (forget * cell).addcmul_(admit, candidate, value=2).sub_(admit)
        self._hidden = (self._cell * 2).sigmoid_().mul_(2).sub_(1).mul_(show)

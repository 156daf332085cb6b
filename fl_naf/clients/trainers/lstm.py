"""Local training of a `WordLSTM` on the CPU, with its forward and backward passes written out.

It takes the same steps as `AutogradTrainer`, and saves time in these ways:

* A batch is packed step by step, longest sentence first, so no work is spent on padding.
* Gradients are scaled to steps and written straight into one flat update. A unit's first step
  reads the message's weights, so a unit of one batch never copies the model.
* The embedding's update holds only the rows of the unit's own words.
* The backward pass stops at the last array that is trained.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import from_numpy, nn

from fl_naf.clients.local import Examples, LocalSGD
from fl_naf.clients.trainers.base import Arrays, Trainer
from fl_naf.clients.trainers.products import Products, quickest
from fl_naf.errors import InputError
from fl_naf.models.lstm import WordLSTM
from fl_naf.training.clipping import joint_norm
from fl_naf.training.preconditioner import Preconditioner

EMBEDDING = "embedding.weight"
INPUT, RECURRENT = "lstm.weight_ih_l0", "lstm.weight_hh_l0"
GATE_BIASES = ("lstm.bias_ih_l0", "lstm.bias_hh_l0")


def is_plain_lstm(model: nn.Module) -> bool:
    """Whether `model` is a `WordLSTM` as built: no layer swapped, tied, hooked or held fixed."""
    if type(model) is not WordLSTM or model.pad != 0:
        return False
    plain, parameters = WordLSTM(model.preset), list(model.parameters())
    return (
        repr(model) == repr(plain)
        and list(map(type, model.modules())) == list(map(type, plain.modules()))
        and len(parameters) == len(model.state_dict()) == len(plain.state_dict())
        and all(parameter.requires_grad for parameter in parameters)
        and {parameter.dtype for parameter in parameters} in ({torch.float32}, {torch.float64})
        and not any(
            value and (name.endswith("_hooks") or name == "forward")
            for module in model.modules()
            for name, value in vars(module).items()
            if isinstance(value, dict) or callable(value)
        )
    )


class LstmTrainer(Trainer):
    """A `Trainer` for a model that passes `is_plain_lstm`."""

    def __init__(self, model: nn.Module, products: Products | None = None) -> None:
        state = model.state_dict()
        self._shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        self._dtype = state[INPUT].numpy().dtype
        self._products = products or quickest(self._dtype)
        self._buffers: Arrays = {}
        self._hidden = self._shapes[RECURRENT][1]
        # sigmoid(x) = tanh(x/2)/2 + 1/2, so one tanh serves the gates i, f, g and o together.
        self._gate_scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], self._dtype), self._hidden)
        self._gate_shift = 1 - self._gate_scale

    def _scratch(self, name: str, *shape: int) -> np.ndarray:
        """Memory kept between steps. It holds another unit's values: write before reading."""
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < size:
            # NumPy asks for huge pages, which PyTorch does not. MKL's rounding depends on the
            # alignment, so that is fixed at 64 bytes.
            spare = np.empty(size + 16, self._dtype)
            self._buffers[name] = spare[-spare.ctypes.data % 64 // spare.itemsize :][:size]
        return self._buffers[name][:size].reshape(shape)

    def _flat(self, name: str, keys: Sequence[str]) -> tuple[torch.Tensor, Arrays]:
        """One buffer for the arrays `keys`, and a view of each."""
        ends = [0, *itertools.accumulate(math.prod(self._shapes[key]) for key in keys)]
        flat = self._scratch(name, ends[-1])
        spans = zip(keys, itertools.pairwise(ends), strict=True)
        return from_numpy(flat), {k: flat[a:b].reshape(self._shapes[k]) for k, (a, b) in spans}

    def begin(
        self,
        arrays: Mapping[str, np.ndarray],
        keys: Sequence[str],
        sgd: LocalSGD,
        preconditioner: Preconditioner,
    ) -> None:
        if not keys:
            raise InputError("Every parameter of the model is frozen. Leave one to train.")
        self._sgd, self._keys = sgd, set(keys)
        dense = [key for key in keys if key != EMBEDDING]
        self._flat_start, start = self._flat("start", dense)
        self._flat_moved, moved = self._flat("moved", dense)
        self._flat_update, self._update = self._flat("update", dense)
        self._flat_sum, self._sum = self._flat("sum", dense)
        _, fixed = self._flat("fixed", [key for key in self._shapes if key not in dense])
        self._start, self._moved = start | fixed, moved | fixed
        for key, array in self._start.items():
            array[:] = arrays[key]
        if EMBEDDING in keys:
            self._sum[EMBEDDING] = self._scratch("embedding sum", *self._shapes[EMBEDDING])
        for total in self._sum.values():
            total.fill(0)
        self._preconditioner = preconditioner.converted(lambda _, m: m.astype(self._dtype))

    def train(self, examples: Examples, seed: int) -> float:
        if examples.targets is not None:
            raise InputError("A WordLSTM learns from token rows. For tuples, pass a loss_fn.")
        rows, (size, width) = examples.inputs.numpy(), self._shapes[EMBEDDING]
        self._words, positions = np.unique(rows, return_inverse=True)
        if rows.size and not 0 <= self._words[0] <= self._words[-1] < size:
            raise IndexError(f"Token ids must be from 0 to {size - 1}.")
        self._word_updates = np.zeros((len(self._words), width), self._dtype)
        positions = positions.reshape(rows.shape)

        self._stepped = False
        with np.errstate(all="ignore"):
            for numbers in self._sgd.batches(len(rows), seed):
                if rows[numbers, 1:].any():
                    self._step(rows[numbers], positions[numbers])
                    self._stepped = True
            if not self._stepped:
                self._flat_update.zero_()
            self._preconditioner.before_clipping({**self._update, EMBEDDING: self._word_updates})
        return joint_norm((self._flat_update.numpy(), self._word_updates))

    def add(self, factor: float) -> None:
        self._flat_sum.add_(self._flat_update, alpha=factor)
        if EMBEDDING in self._keys:
            self._sum[EMBEDDING][self._words] += factor * self._word_updates

    def total(self) -> Arrays:
        return self._sum

    def _step(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """One step of SGD, added to the update. `positions` are the rows' indices into `_words`."""
        products, weights, hidden = self._products, self._start, self._hidden
        if self._stepped:
            torch.add(self._flat_start, self._flat_update, out=self._flat_moved)
            weights = self._moved

        # Pack the tokens: step t is edges[t]:edges[t + 1], and its sentences lead step t - 1's.
        lengths = ((rows[:, 1:] != 0) * np.arange(1, rows.shape[1])).max(1)
        order = np.argsort(-lengths, kind="stable")
        step, rank = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order])
        sentence, counts = order[rank], np.bincount(step)
        edges = [0, *itertools.accumulate(counts.tolist())]
        tokens, first = len(step), edges[1]
        previous = np.arange(first, tokens) - counts[step[first:] - 1]
        inputs, targets = positions[sentence, step], rows[sentence, step + 1]

        embedded = weights[EMBEDDING][rows[sentence, step]] + self._word_updates[inputs]
        gates = self._scratch("gates", tokens, 4 * hidden)
        bias = weights[GATE_BIASES[0]] + weights[GATE_BIASES[1]]
        products.forward(embedded, weights[INPUT], bias, gates)
        cells, squashed, states = self._recur(gates, weights[RECURRENT], edges)
        projected = self._scratch("projected", *embedded.shape)
        products.forward(
            states, weights["projection.weight"], weights["projection.bias"], projected
        )
        errors = self._scratch("logits", tokens, len(weights["output.bias"]))
        products.forward(projected, weights["output.weight"], weights["output.bias"], errors)
        torch.softmax(from_numpy(errors), 1, out=from_numpy(errors))
        errors[np.arange(tokens), targets] -= 1

        # Each token's share of the step goes on the narrow side of the two widest products.
        scored = targets != 0
        shares = (scored * (-self._sgd.learning_rate / scored.sum())).astype(self._dtype)
        self._descend_weight("output.weight", errors, projected * shares[:, None])
        self._descend_biases(["output.bias"], shares, errors)
        if all(key.startswith("output") for key in self._keys):
            return
        ones, d_projected = np.ones_like(shares), projected
        products.backward(errors, weights["output.weight"], d_projected)
        d_projected *= shares[:, None]
        self._descend_weight("projection.weight", d_projected, states)
        self._descend_biases(["projection.bias"], ones, d_projected)
        if all(key.startswith(("output", "projection")) for key in self._keys):
            return

        d_states = self._scratch("d states", tokens, hidden)
        products.backward(d_projected, weights["projection.weight"], d_states)
        d_gates = self._gate_slopes(gates, cells, squashed, previous)
        self._recur_back(d_gates, d_states, gates, squashed, weights[RECURRENT], edges)
        self._descend_weight(RECURRENT, d_gates[first:], states[previous])
        self._descend_weight(INPUT, d_gates, embedded)
        self._descend_biases(GATE_BIASES, ones, d_gates)
        if EMBEDDING in self._keys:
            products.backward(d_gates, weights[INPUT], embedded)
            from_numpy(self._word_updates).index_add_(0, from_numpy(inputs), from_numpy(embedded))

    def _descend_weight(self, key: str, d_outputs: np.ndarray, inputs: np.ndarray) -> None:
        if key in self._keys and len(inputs):
            self._products.outer(d_outputs, inputs, self._update[key], add=self._stepped)
        elif key in self._keys and not self._stepped:
            self._update[key].fill(0)

    def _descend_biases(self, keys: Sequence[str], shares: np.ndarray, d: np.ndarray) -> None:
        if trained := self._keys.intersection(keys):
            step = shares @ d
            for key in trained:
                self._update[key][:] = self._update[key] + step if self._stepped else step

    def _recur(self, gates: np.ndarray, weight: np.ndarray, edges: list[int]) -> np.ndarray:
        """Turn the gates' inputs into their values. Returns the cells c, tanh(c) and states h."""
        cells, squashed, states = held = self._scratch("cells", 3, len(gates), self._hidden)
        i, f, g, o = gates.reshape(len(gates), 4, -1).transpose(1, 0, 2)
        before = 0
        for start, end in itertools.pairwise(edges):
            now, then = slice(start, end), slice(before, before + end - start)
            gate, cell = gates[now], cells[now]
            if start:
                self._products.thin_forward(states[then], weight, gate)
            gate *= self._gate_scale
            np.tanh(gate, out=gate)
            gate *= self._gate_scale
            gate += self._gate_shift
            np.multiply(i[now], g[now], out=cell)
            if start:
                cell += f[now] * cells[then]
            np.multiply(o[now], np.tanh(cell, out=squashed[now]), out=states[now])
            before = start
        return held

    def _gate_slopes(
        self, gates: np.ndarray, cells: np.ndarray, squashed: np.ndarray, previous: np.ndarray
    ) -> np.ndarray:
        """For all tokens at once: dc/di, dc/df, dc/dg and dh/do, with respect to gates' inputs."""
        slopes, first = self._scratch("d gates", *gates.shape), len(gates) - len(previous)
        np.subtract(1, gates, out=slopes)
        slopes *= gates
        i, _, g, _ = gates.reshape(len(gates), 4, -1).transpose(1, 0, 2)
        of_i, of_f, of_g, of_o = slopes.reshape(len(gates), 4, -1).transpose(1, 0, 2)
        of_i *= g
        of_f[:first] = 0
        of_f[first:] *= cells[previous]
        np.multiply(1 - g * g, i, out=of_g)
        of_o *= squashed
        return slopes

    def _recur_back(
        self,
        slopes: np.ndarray,
        d_states: np.ndarray,
        gates: np.ndarray,
        squashed: np.ndarray,
        weight: np.ndarray,
        edges: list[int],
    ) -> None:
        """Back through time, turning `slopes` into the gradients of the gates' inputs."""
        _, f, _, o = gates.reshape(len(gates), 4, -1).transpose(1, 0, 2)
        by_gate = slopes.reshape(len(gates), 4, -1)
        d_cells = (1 - squashed * squashed) * o  # dh/dc, until its step is reached.
        later = slice(0, 0)
        for end, start in itertools.pairwise(reversed(edges)):
            now, going_on = slice(start, end), slice(start, start + later.stop - later.start)
            if later.stop:
                self._products.thin_backward(slopes[later], weight, d_states[going_on])
            d_cells[now] *= d_states[now]
            if later.stop:
                d_cells[going_on] += f[later] * d_cells[later]
            by_gate[now, :3] *= d_cells[now, None]
            by_gate[now, 3] *= d_states[now]
            later = now

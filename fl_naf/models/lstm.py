"""The next-word LSTM of the federated Stack Overflow benchmark, in two sizes."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from fl_naf.errors import InputError


@dataclass(frozen=True)
class Preset:
    """The sizes of a `WordLSTM`. Its vocabulary is `words` plus pad, unknown, start and end."""

    words: int
    embedding: int
    hidden: int


PRESETS = {
    "small": Preset(words=4000, embedding=64, hidden=192),
    "lstm-4m": Preset(words=10_000, embedding=96, hidden=670),
}
"""The built-in LSTMs' sizes, by name."""


class WordLSTM(nn.Module):
    """Embedding, one LSTM layer, a linear projection, and an untied output layer.

    Parameters
    ----------
    preset
        The sizes, or the name of one of `PRESETS`.
    seed
        The initial weights are a function of this alone. They have PyTorch's default
        distributions, and building a model leaves the global generator as it was.
    initial_weights
        ``keras`` gives Keras's default distributions instead, as TensorFlow Federated's Stack
        Overflow baseline has them.
    """

    pad = 0

    def __init__(
        self, preset: Preset | str, seed: int = 0, *, initial_weights: str = "pytorch"
    ) -> None:
        super().__init__()
        if initial_weights not in ("pytorch", "keras"):
            raise InputError(f"initial_weights must be pytorch or keras, not {initial_weights!r}.")
        if isinstance(preset, str):
            if preset not in PRESETS:
                raise InputError(f"There is no preset {preset!r}. Use {' or '.join(PRESETS)}.")
            preset = PRESETS[preset]
        self.preset = preset
        size = preset.words + 4
        with torch.random.fork_rng(devices=[]):
            self.embedding = nn.Embedding(size, preset.embedding)
            self.lstm = nn.LSTM(preset.embedding, preset.hidden, batch_first=True)
            self.projection = nn.Linear(preset.hidden, preset.embedding)
            self.output = nn.Linear(preset.embedding, size)

        generator = torch.Generator().manual_seed(seed)
        (self._draw_as_keras if initial_weights == "keras" else self._draw_as_pytorch)(generator)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Next-token logits [batch, length, vocabulary] for `tokens` [batch, length]."""
        hidden, _ = self.lstm(self.embedding(tokens))
        return self.output(self.projection(hidden))

    def _draw_as_pytorch(self, generator: torch.Generator) -> None:
        preset = self.preset
        nn.init.normal_(self.embedding.weight, generator=generator)
        for layer, fan_in in (
            (self.lstm, preset.hidden),
            (self.projection, preset.hidden),
            (self.output, preset.embedding),
        ):
            bound = 1 / math.sqrt(fan_in)
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=generator)

    def _draw_as_keras(self, generator: torch.Generator) -> None:
        """Keras draws the four gates' weights as one matrix, and opens the forget gate."""
        weights = self.state_dict()
        nn.init.uniform_(weights.pop("embedding.weight"), -0.05, 0.05, generator=generator)
        nn.init.orthogonal_(weights.pop("lstm.weight_hh_l0"), generator=generator)
        for weight in weights.values():
            if weight.ndim == 2:
                nn.init.xavier_uniform_(weight, generator=generator)
            else:
                weight.zero_()
        weights["lstm.bias_ih_l0"].chunk(4)[1].fill_(1)

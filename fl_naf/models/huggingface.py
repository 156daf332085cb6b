"""Load and train Hugging Face causal language models. Needs the extra `hf`."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_naf.data import Corpus
from fl_naf.errors import InputError, check_count
from fl_naf.models.products import FastProducts
from fl_naf.models.transformer import CachedTransformer, context_of

PREFIX = "hf:"
PAD = -100
_ROW_TOKENS = 128


def import_transformers() -> ModuleType:
    """The `transformers` package, or an error that says how to get it."""
    try:
        import transformers
    except ImportError:
        raise InputError(
            "Hugging Face models need the package transformers. Install fl-naf's extra `hf`."
        ) from None
    return transformers


class HuggingFaceFamily:
    """The `Family` of ``hf:NAME_OR_FOLDER[,tokens=N]``. It runs no code that a model ships."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._source, tokens = name.removeprefix(PREFIX), _ROW_TOKENS
        if sized := re.fullmatch(r"(.*),tokens=(.*)", self._source):
            given = int(sized[2]) if sized[2].isdecimal() else sized[2]
            self._source, tokens = sized[1], check_count(f"tokens in {name}", given, at_least=2)
        config = self._load("AutoConfig")
        if not _is_causal(config):
            raise InputError(f"{self._source} is not a causal language model, such as GPT-2.")
        self._row_tokens = min(tokens, context_of(config) or tokens)
        self.words: int | None = None
        self.vocabulary_size: int = config.get_text_config().vocab_size
        self.pad, self.end = PAD, self.tokenizer.eos_token_id
        if self.end is None or not 1 < len(self.tokenizer) <= self.vocabulary_size:
            raise InputError(
                f"{self._source} needs a tokeniser that has an end token and fits the model's "
                f"{self.vocabulary_size:,} logits. Save the model's own tokeniser beside it."
            )
        start = self.tokenizer.bos_token_id
        self._start = self.end if start is None else start
        self.unscored: tuple[int, ...] = (PAD, self.end)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tokenizer"}

    @cached_property
    def tokenizer(self) -> Any:
        """The model's own tokeniser."""
        return self._load("AutoTokenizer")

    def build(self) -> nn.Module:
        """The pretrained model, in float32. Its attribute `model` is the Hugging Face object."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For any weight that the checkpoint lacks.
            return CausalLM(self._load("AutoModelForCausalLM", dtype=torch.float32))

    def sequences(self, corpus: Corpus, unit: str, limit: int | None = None) -> np.ndarray:
        """Each of the unit's texts and its end token, cut into rows."""
        pieces = list(islice(self._pieces(corpus.texts(unit)), limit))
        rows = np.full((len(pieces), self._row_tokens + 1), PAD, dtype=np.int64)
        rows[:, 0] = self._start
        for row, piece in zip(rows, pieces, strict=True):
            row[1 : len(piece) + 1] = piece
        return rows

    def encode(self, prompt: str) -> list[int]:
        """A start token, then the prompt's. A special token spelt out in it is ordinary text."""
        text = prompt.encode(errors="replace").decode()
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return [self._start, *self.tokenizer(text, **options)["input_ids"]]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`."""
        known = [int(token) for token in ids if token != PAD]
        return self.tokenizer.decode(
            known, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def decoder(self, module: Any) -> "CachedTransformer":
        """A model from `build`, ready for decoding."""
        return CachedTransformer(module.model, self.tokenizer)

    def _pieces(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for text in texts:
            ids = [*self.encode(text)[1:], self.end]
            # No row is made for the end token alone.
            for first in range(0, len(ids) - 1, self._row_tokens):
                yield ids[first : first + self._row_tokens]

    def _load(self, kind: str, **options: Any) -> Any:
        transformers = import_transformers()
        bars = transformers.utils.logging
        shown = bars.is_progress_bar_enabled()
        if not sys.stderr.isatty():
            bars.disable_progress_bar()
        try:
            loader = getattr(transformers, kind)
            return loader.from_pretrained(self._source, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Cannot load {self.name}: give a causal language model's name on Hugging Face, "
                f"or a folder that save_pretrained wrote. ({reason})"
            ) from error
        finally:
            if shown:
                bars.enable_progress_bar()


class CausalLM(nn.Module):
    """Padded token rows to logits. A tied weight is in the state dict once, so is clipped once."""

    pad = PAD

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        first_key: dict[int, str] = {}
        self._aliases = {
            key: first
            for key, tensor in self.state_dict(keep_vars=True).items()
            if (first := first_key.setdefault(id(tensor), key)) != key
        }
        self.register_state_dict_post_hook(_drop_aliases)
        self.register_load_state_dict_pre_hook(_restore_aliases)

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits ``[batch, length, vocabulary]``. Padding comes last, so no real token sees it."""
        inputs = tokens.clamp(min=0)
        with FastProducts():
            mask = torch.ones_like(inputs)
            return self.model(input_ids=inputs, attention_mask=mask, use_cache=False).logits


def _drop_aliases(module: CausalLM, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for alias in module._aliases:
        del state[prefix + alias]


def _restore_aliases(module: CausalLM, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for alias, key in module._aliases.items():
        if prefix + key in state:
            state[prefix + alias] = state[prefix + key]


def _is_causal(config: Any) -> bool:
    transformers = import_transformers()
    # BERT and its kin load as causal models too, but then see the tokens they are to predict.
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = masked and not getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not sees_ahead

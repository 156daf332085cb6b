"""The family of a function that builds a module. A folder keeps its text side, and never code."""

import hashlib
import inspect
import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_naf.data import Corpus, Vocabulary
from fl_naf.errors import InputError
from fl_naf.files import read_json, write_json
from fl_naf.models import hub
from fl_naf.models.own_checks import check_model, probe
from fl_naf.models.own_text import PlainText, is_data, load_tokenizer
from fl_naf.models.plain import UncachedModel, logits_of
from fl_naf.models.text import ROW_TOKENS, PieceText, Text, TextFamily, WordText
from fl_naf.models.word_transformer import WordTransformer
from fl_naf.models.wrapped import Wrapped, fixed_draws
from fl_naf.own_code import OwnCode, name_of, resolve
from fl_naf.paths import RunPaths

FORMAT = 1
RECORD, TOKENIZER = "family.json", "tokenizer"
BUILT_IN = {"transformer": WordTransformer}
_MOST_WORDS = 10_000


@dataclass(frozen=True)
class Record:
    """What `family.json` holds: names, and what makes the same tokens again.

    The tokeniser is the folder's word list if it has no name, and the folder's `tokenizer` if
    `stored`, in which case `ids` of its ids are used.
    """

    model: str
    tokenizer: str | None = None
    stored: bool = False
    ids: int = 0
    tokens: int = ROW_TOKENS
    digest: str | None = None

    @classmethod
    def load(cls, folder: Path) -> "Record":
        """Read the one in `folder`."""
        document = read_json(folder / RECORD, FORMAT)
        if not isinstance(document.get("model"), str):
            raise InputError(f"{folder / RECORD} names no model. Restore it, or make it again.")
        return cls(**{key: document[key] for key in document.keys() & cls.__annotations__.keys()})

    def save(self, folder: Path) -> None:
        """Write it into `folder`."""
        write_json(folder / RECORD, {"format": FORMAT, **asdict(self)})


class OwnFamily(TextFamily):
    """The `Family` of a function, or of the name of one, which each process then imports."""

    def __init__(self, name: str, function: Any, text: Text) -> None:
        self.text, self._function = text, function
        super().__init__(name)
        check_model(name, partial(_make, name, function, self.vocabulary_size), text)

    def build(self, seed: int = 0) -> nn.Module:
        """The function's model, in float32. Its attribute `model` is that module."""
        model = _make(self.name, self._function, self.vocabulary_size, seed)
        return _OwnLM(model, self.pad, self.vocabulary_size)

    def decoder(self, module: nn.Module) -> UncachedModel:
        """A model from `build`, ready for decoding. It reads as many tokens as a row holds."""
        return UncachedModel(module, _digest(self.text), self.text.row_tokens)


class _OwnLM(Wrapped):
    def __init__(self, model: nn.Module, pad: int, size: int) -> None:
        super().__init__(model, pad)
        self._size = size

    def forward(self, tokens: Tensor) -> Tensor:
        return logits_of(self.model(tokens.clamp(min=0).contiguous()))[..., : self._size]


def begin_own(folder: Path, code: OwnCode, corpus: Corpus, tokens: int | None) -> OwnFamily:
    """The family of `code`, whose text side is settled now and written into `folder`."""
    record = Record(name_of(code.model), tokens=tokens or ROW_TOKENS)
    function, logits = BUILT_IN.get(record.model, code.model), None
    if not _takes_size(record.model, resolve(function)):
        model = _make(record.model, function, 0)
        logits = probe(record.model, model, torch.zeros(3, 2, dtype=torch.int64)).shape[2]
    if code.tokenizer is None:
        words = len(corpus.vocabulary(_MOST_WORDS).words)
        words = words if logits is None else max(min(words, logits - 4), 1)
        corpus.vocabulary(words).save(RunPaths(folder).vocabulary)
    else:
        tokenizer = load_tokenizer(code.tokenizer)
        record = replace(record, tokenizer=name_of(code.tokenizer))
        if is_data(tokenizer):
            tokenizer.save_pretrained(folder / TOKENIZER)
            ids = max(tokenizer.get_vocab().values(), default=0) + 1
            record = replace(record, stored=True, ids=min(ids, logits or ids))
    text = _text(folder, record, replace(code, tokenizer=None) if record.stored else code)
    replace(record, digest=_digest(text)).save(folder)
    return OwnFamily(record.model, function, text)


def open_own(folder: Path, code: OwnCode) -> OwnFamily:
    """The family that `begin_own` wrote into `folder`, if `code` gives or allows what it needs."""
    record = Record.load(folder)
    function = BUILT_IN.get(record.model) or code.choose("model", record.model, folder)
    text = _text(folder, record, code)
    if _digest(text) != record.digest:
        raise InputError(
            f"The tokeniser's ids no longer mean what they did when {folder} was made. Give it the "
            "same tokeniser, and see that this numbers its tokens alike in every process."
        )
    return OwnFamily(record.model, function, text)


def _text(folder: Path, record: Record, code: OwnCode) -> Text:
    if record.tokenizer is None:
        return WordText(Vocabulary.load(RunPaths(folder).vocabulary))
    if record.stored and code.tokenizer is None:
        tokenizer = hub.load("AutoTokenizer", str((folder / TOKENIZER).resolve()))
    else:
        tokenizer = load_tokenizer(code.choose("tokenizer", record.tokenizer, folder))
    if record.stored and is_data(tokenizer):
        return hub.HubText(tokenizer, record.ids, record.tokens)
    return PlainText(tokenizer, record.tokens)


def _digest(text: Any) -> str:
    meanings = text.meanings() if isinstance(text, PieceText) else text.vocabulary.words
    return hashlib.sha256(json.dumps([text.end, meanings]).encode()).hexdigest()


def _takes_size(name: str, function: Any) -> bool:
    if isinstance(function, nn.Module) or not callable(function):
        raise InputError(
            f"model must be a function or a class that builds the module, and {name} is "
            f"{'a built one' if isinstance(function, nn.Module) else 'neither'}."
        )
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _make(name: str, function: Any, size: int, seed: int = 0) -> nn.Module:
    function = resolve(function)
    arguments = [size] * _takes_size(name, function)
    try:
        with fixed_draws(seed):
            model = function(*arguments)
    except Exception as error:
        raise InputError(
            f"{name}({', '.join(map(str, arguments))}) failed: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(f"{name} has lazy layers. Run the model once in the function.")
    return model.cpu().float()

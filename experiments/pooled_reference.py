"""What ordinary pooled training reaches on a corpus: the yardstick for `fl-naf compare`.

    python experiments/pooled_reference.py CORPUS OUT [--models public unprotected safe]

The model, the training loop, CP-Δ and the scoring are plain PyTorch. The product only reads the
corpus and says which units are in which shard, held back or scored, so the test tokens are those
of `compare`. Weights are saved in OUT, and those already there are scored without training.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fl_naf.data import Corpus
from fl_naf.units import name_hash, shard_of

SIZES = {"small": (4000, 64, 192), "lstm-4m": (10_000, 96, 670)}  # Words, embedding, hidden.
TEST_UNITS, TEST_SENTENCES, SHARDS = 400, 32, 2


@dataclass(frozen=True)
class Recipe:
    sentences: int  # Of each unit, at most.
    epochs: int
    batch: int
    rate: float
    weight_decay: float
    dropout: float


PUBLIC = Recipe(sentences=256, epochs=6, batch=64, rate=0.01, weight_decay=0.3, dropout=0.2)
FURTHER = Recipe(sentences=32, epochs=3, batch=128, rate=0.004, weight_decay=0.1, dropout=0.1)


class Model(nn.Module):
    def __init__(self, words: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words + 4, embedding)
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True)
        self.projection = nn.Linear(hidden, embedding)
        self.output = nn.Linear(embedding, words + 4)

    def forward(self, rows: Tensor, dropout: float = 0.0) -> Tensor:
        """The logits for each of `targets(rows)`."""
        states, _ = self.lstm(nn.functional.dropout(self.embedding(rows[:, :-1]), dropout))
        states = nn.functional.dropout(states[rows[:, 1:] != 0], dropout)
        return self.output(self.projection(states))


def targets(rows: Tensor) -> Tensor:
    return rows[:, 1:][rows[:, 1:] != 0]


def train(model: Model, rows: Tensor, recipe: Recipe) -> None:
    """AdamW on shuffled sentences. The rate rises for a tenth of the steps, then falls to 0."""
    batches = [
        b for _ in range(recipe.epochs) for b in torch.randperm(len(rows)).split(recipe.batch)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
    for step, batch in enumerate(batches):
        done = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = recipe.rate * min(done / 0.1, (1 - done) / 0.9)
        optimizer.zero_grad()
        logits = model(rows[batch], recipe.dropout)
        nn.functional.cross_entropy(logits, targets(rows[batch])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@torch.no_grad()
def score(models: list[Model], rows: Tensor) -> str:
    """Loss and top-1 of one model, or of max CP-Δ over several: their renormalised minimum."""
    loss = k = hits = scored = 0.0
    for batch in rows.split(64):
        least = torch.stack([model(batch).log_softmax(1) for model in models]).amin(0)
        wanted, log_total = targets(batch), least.logsumexp(1)
        words = wanted <= least.shape[1] - 4  # Top-1 leaves out the unknown and end tokens.
        loss += float(nn.functional.cross_entropy(least, wanted, reduction="sum"))
        k -= float(log_total.sum())
        hits += int((least.argmax(1) == wanted)[words].sum())
        scored += int(words.sum())
    tokens = len(targets(rows))
    cost = f", k {k / tokens:.3f} a token" if len(models) > 1 else ""
    return f"loss {loss / tokens:.3f}, top-1 {hits / scored:.1%}{cost}"


def main() -> None:
    kinds = ["public", "unprotected", "safe"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Corpus.open, help="a folder from `fl-naf prepare`")
    parser.add_argument(
        "out", type=Path, help="a folder for this corpus's, size's and seed's weights"
    )
    parser.add_argument("--models", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    corpus, size = options.corpus, SIZES[options.size]
    options.out.mkdir(parents=True, exist_ok=True)

    def read(units: list[str], limit: int) -> Tensor:
        rows = [corpus.sentences(unit, words=size[0], limit=limit) for unit in units]
        return torch.from_numpy(np.concatenate(rows))

    by_hash = sorted(corpus.units("test"), key=lambda unit: name_hash("evaluation", unit))
    test = read(by_hash[:TEST_UNITS], TEST_SENTENCES)
    print(f"Scoring {len(targets(test)):,} test tokens", flush=True)

    def trained(name: str, units: list[str], recipe: Recipe, start: Model | None = None) -> Model:
        torch.manual_seed(options.seed)
        model, file, took = Model(*size), options.out / f"{name}.pt", ""
        if file.exists():
            model.load_state_dict(torch.load(file))
        else:
            began = time.process_time()
            model.load_state_dict((start or model).state_dict())
            train(model, read(units, recipe.sentences), recipe)
            torch.save(model.state_dict(), file)
            took = f" ({time.process_time() - began:.0f} CPU seconds)"
        print(f"{name}: {score([model], test)}{took}", flush=True)
        return model

    # `compare` holds a tenth of the public units back from its warm start.
    public = [unit for unit in corpus.units("public") if name_hash("validation", unit) % 10]
    start, protected = trained("public", public, PUBLIC), corpus.units("train")
    if "unprotected" in options.models:
        trained("unprotected", public + protected, FURTHER, start)
    if "safe" in options.models:
        safe = []
        for shard in range(1, SHARDS + 1):
            members = [unit for unit in protected if shard_of(unit, SHARDS) == shard]
            safe.append(trained(f"safe-{shard}", public + members, FURTHER, start))
        print(f"cp-delta-max: {score(safe, test)}")


if __name__ == "__main__":
    main()

"""Cohorts and noise, from AES in place of a generator whose state can be recovered."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from randomgen import AESCounter


def name_blocks(units: Iterable[str]) -> np.ndarray:
    """One cipher block for each unit, from its name alone: shape [units, 16]."""
    digests = (hashlib.sha256(unit.encode(errors="surrogatepass")).digest()[:16] for unit in units)
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 16)


class Randomness:
    """All of one model's randomness on the server.

    A unit's chance in a round is its own name, encrypted under that round's key. It is therefore
    independent of which other units exist, of their order and of where they live. The key is kept
    with the checkpoint, so that crashing the server cannot redraw a cohort. Without a seed, noise
    does not come from the key: it is new in every round and is stored nowhere.
    """

    def __init__(self, key: bytes, seeded: bool) -> None:
        self.key, self.seeded = key, seeded

    @classmethod
    def create(cls, seed: int | None, stream: str) -> "Randomness":
        """Draw from the operating system, or derive from `seed` for the model named `stream`."""
        if seed is None:
            return cls(secrets.token_bytes(32), seeded=False)
        return cls(hmac.digest(str(seed).encode(), stream.encode(), "sha256"), seeded=True)

    def poisson_cohort(self, server_round: int, blocks: np.ndarray, rate: float) -> np.ndarray:
        """Indices of units, each chosen independently with a chance of at most `rate`."""
        if rate >= 1:
            return np.arange(len(blocks))
        return np.flatnonzero(self._draws("cohort", server_round, blocks) < int(rate * 2**64))

    def fixed_cohort(
        self, server_round: int, blocks: np.ndarray, size: int, purpose: str = "cohort"
    ) -> np.ndarray:
        """Ascending indices of `size` units chosen uniformly, or of all if there are no more."""
        if size >= len(blocks):
            return np.arange(len(blocks))
        return np.sort(np.argpartition(self._draws(purpose, server_round, blocks), size)[:size])

    def noise(self, server_round: int) -> np.random.Generator:
        """The generator of one round's noise."""
        key = self._derive("noise", server_round) if self.seeded else secrets.token_bytes(16)
        return np.random.Generator(AESCounter(key=int.from_bytes(key[:16], "big")))

    def _derive(self, purpose: str, server_round: int) -> bytes:
        return hmac.digest(self.key, f"{purpose} {server_round}".encode(), "sha256")

    def _draws(self, purpose: str, server_round: int, blocks: np.ndarray) -> np.ndarray:
        # ECB is what is wanted here: a pseudo-random function of each block by itself.
        cipher = Cipher(algorithms.AES(self._derive(purpose, server_round)), modes.ECB())
        return np.frombuffer(cipher.encryptor().update(blocks.reshape(-1).data), "<u8")[::2]

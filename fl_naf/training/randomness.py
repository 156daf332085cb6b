"""Cohorts and noise, from AES in place of a generator whose state can be recovered."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from randomgen import AESCounter


class Members:
    """The units that a cohort is drawn from, each with a cipher block made from its name alone."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        encoded = (name.encode(errors="surrogatepass") for name in self.names)
        self.blocks = b"".join(hashlib.sha256(name).digest()[:16] for name in encoded)

    def at(self, indices: Iterable[int]) -> list[str]:
        """The names at `indices`."""
        return [self.names[index] for index in indices]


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

    def draws(self, server_round: int, members: Members, purpose: str = "cohort") -> np.ndarray:
        """A uniform 64-bit number for each unit."""
        # ECB is what is wanted here: a pseudo-random function of each block by itself.
        cipher = Cipher(algorithms.AES(self._derive(purpose, server_round)), modes.ECB())
        return np.frombuffer(cipher.encryptor().update(members.blocks), "<u8")[::2]

    def fixed_cohort(
        self, server_round: int, members: Members, size: int, purpose: str = "cohort"
    ) -> list[str]:
        """`size` units chosen uniformly, or all if there are no more, in their own order."""
        if size >= len(members.names):
            return members.names
        draws = self.draws(server_round, members, purpose)
        return members.at(np.sort(np.argpartition(draws, size)[:size]))

    def next_in_pass(self, server_round: int, members: Members, size: int) -> list[str]:
        """The round's share, of at most `size` units, of a pass over all in a shuffled order."""
        count = len(members.names)
        rounds = -(-count // size)
        passes, turn = divmod(server_round - 1, rounds)
        first, end = turn * count // rounds, (turn + 1) * count // rounds
        order = np.argpartition(self.draws(passes, members, "pass"), (first, end - 1))
        return members.at(np.sort(order[first:end]))

    def noise(self, server_round: int) -> np.random.Generator:
        """The generator of one round's noise."""
        key = self._derive("noise", server_round) if self.seeded else secrets.token_bytes(16)
        return np.random.Generator(AESCounter(key=int.from_bytes(key[:16], "big")))

    def _derive(self, purpose: str, server_round: int) -> bytes:
        return hmac.digest(self.key, f"{purpose} {server_round}".encode(), "sha256")

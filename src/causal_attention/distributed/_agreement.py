"""The ranks compare their arguments before any tensor moves, so that all go on or all raise.

Each sends one JSON message of a fixed size, whatever it was called with and whatever went wrong.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ._ranks import Ring

_MESSAGE_BYTES = 4096
_MOST_FACT_CHARACTERS = 200  # a call has a dozen facts, in ASCII
_MOST_ERROR_CHARACTERS = 320  # JSON takes up to 12 bytes for one

Checked = TypeVar("Checked")

_calls = itertools.count(1)


class Claims(NamedTuple):
    facts: dict[str, str]  # must be equal on every rank
    tokens: dict[str, int]  # this rank's own, by argument


def agree(
    ring: Ring, call: str, hint: object, check: Callable[[], tuple[Checked, Claims]]
) -> tuple[Checked, dict[str, list[int]], str]:
    """Runs this rank's `check`. Raises everywhere, or returns its result, every rank's tokens,
    and a name for this call that all ranks share, by which its backward pass is told from others.

    `hint` is the caller's first tensor, unchecked.
    """
    try:
        checked, claims = check()
    except Exception as error:
        # Any failure at all, since the others are about to wait for this rank.
        text = str(error)[:_MOST_ERROR_CHARACTERS]
        _exchange(ring, hint, {"error": text, "wrong_type": isinstance(error, TypeError)})
        raise
    facts = {name: _shortened(fact) for name, fact in {"the call": call, **claims.facts}.items()}
    messages = _exchange(
        ring, hint, {"facts": facts, "tokens": claims.tokens, "number": next(_calls)}
    )
    for rank, message in enumerate(messages):
        if "error" in message:
            kind = TypeError if message["wrong_type"] else ValueError
            raise kind(f"on rank {rank}, {message['error']}")
    first = messages[0]["facts"]
    for name, expected in first.items():
        for rank, message in enumerate(messages):
            if (found := message["facts"].get(name)) != expected:
                raise ValueError(
                    f"{name} is {found} on rank {rank} but {expected} on rank 0; "
                    "expected the same on every rank"
                )
    tokens = {name: [m["tokens"][name] for m in messages] for name in claims.tokens}
    return checked, tokens, f"number {messages[0]['number']}"


def checksum(values: Iterable[Any]) -> str:
    """Of arrays, integers and Nones: their shapes and contents."""
    digest = hashlib.blake2b(digest_size=8)
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        else:
            digest.update(f"{value!r},".encode())
    return digest.hexdigest()


def _shortened(fact: str) -> str:
    if len(fact) <= _MOST_FACT_CHARACTERS:
        return fact
    return f"{fact[:_MOST_FACT_CHARACTERS]}... (checksum {checksum([fact])})"


def _exchange(ring: Ring, hint: object, message: dict[str, Any]) -> list[Any]:
    if ring.ranks == 1:
        return [message]
    text = bytearray(json.dumps(message).encode().ljust(_MESSAGE_BYTES))
    ours = torch.frombuffer(text, dtype=torch.uint8).to(ring.message_device(hint))
    return [json.loads(row.tobytes()) for row in ring.gather(ours).numpy(force=True)]

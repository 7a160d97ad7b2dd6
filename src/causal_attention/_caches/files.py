"""Caches as safetensors files. docs/generation.md describes the format."""

import json
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._arrays import FLOAT_BITS
from .._files import written_whole
from .._plan import BLOCK_KEYS
from .._shapes import MAX_DIM
from .blocks import blocks_for
from .forms import BITS, CENTRES, Form, Records
from .history import History

VERSION = 2

FilePath: TypeAlias = str | os.PathLike[str]


def save_histories(path: FilePath, kind: str, histories: Sequence[History | None]) -> None:
    """`kind` is the class that can load them. None stands for a layer that holds nothing."""
    from safetensors.numpy import save

    layers = []
    arrays: Records = {}
    for index, history in enumerate(histories):
        described, records = (None, {}) if history is None else history.contents()
        layers.append(described)
        arrays |= {
            f"{index}.{name}": x.copy("C") if not x.flags.c_contiguous else x
            for name, x in records.items()
        }
    metadata = {"format": kind, "version": str(VERSION), "layers": json.dumps(layers)}
    with written_whole(path) as file:
        file.write(save(arrays, metadata) if arrays else _header_alone(metadata))


def _header_alone(metadata: dict[str, str]) -> bytes:
    """Given no arrays, older versions of safetensors write a file that none can read."""
    header = json.dumps({"__metadata__": metadata}).encode()
    return len(header).to_bytes(8, "little") + header


def load_histories(path: FilePath, kind: str) -> list[History | None]:
    from safetensors import SafetensorError, safe_open

    name = os.fspath(path)
    open(name, "rb").close()  # for Python's own errors
    try:
        with safe_open(name, "np") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) != kind:
                what = f"a {found!r}" if str(found).startswith("causal_attention") else "no cache"
                raise _Refusal(f"{name} holds {what}; expected a file that {kind} saved")
            if int(metadata["version"]) > VERSION:
                raise _Refusal(
                    f"{name} has format version {int(metadata['version'])}, from a newer release; "
                    f"expected at most {VERSION}. Upgrade causal-attention"
                )
            return [
                None
                if described is None
                else _read_layer(file, index, described, int(metadata["version"]))
                for index, described in enumerate(json.loads(metadata["layers"]))
            ]
    except _Refusal as refusal:
        raise ValueError(str(refusal)) from None
    except SafetensorError as error:
        raise ValueError(f"{name} is cut short, damaged or no safetensors file: {error}") from None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is a damaged cache file: {error}") from None


class _Refusal(Exception):
    """A sound file that is not for us."""


def _read_layer(file: Any, index: int, described: dict[str, Any], version: int) -> History:
    window, kept, length, dropped = counts = [
        described[x] for x in ("window", "kept", "length", "dropped")
    ]
    _require(all(type(x) is int and 0 <= x < 2**62 for x in counts), "a count is no whole number")
    _require(not dropped or (window and kept + dropped <= length), "it drops keys that it lacks")
    padding = described.get("padding", 0)
    _require(type(padding) is int and 0 <= padding <= kept, "its padding is not among its keys")
    _require(all(x is None or x in BITS for x in described["types"]), "a type is unknown")
    records: Records = {}
    if described["form"] is None:
        _require(not length, "it has a length but no arrays")
        return History.from_contents(described, records)

    form = Form.from_description(described["form"])
    _require(form.framework in ("numpy", "torch", "jax"), "the framework is unknown")
    _require(form.rank in (2, 3, 4), "the number of axes is unknown")
    for name, side in form.sides().items():
        is_known = side.element in BITS and side.given in FLOAT_BITS and 1 <= side.dim <= MAX_DIM
        _require(is_known and form.heads > 0, f"the type or size of {name} is unknown")
        held = length - dropped
        expected: dict[str, Any] = {name: (side.record_type, (held, side.record_width))}
        if side.is_quantised:
            expected[f"{name}_scales"] = ("uint16", (held,))
        if side.is_quantised and name == "k" and version > 1:
            gap = max((kept + dropped) // BLOCK_KEYS - blocks_for(kept), 0)
            expected["k_centred"] = ("uint8", (held,))
            expected[CENTRES] = ("uint16", (blocks_for(length) - gap, side.dim))
        for key, (dtype, width) in expected.items():
            array = records[key] = file.get_tensor(f"{index}.{key}")
            shape = (len(records["k"]), form.heads, *width)
            _require(
                array.dtype == dtype and array.shape == shape, f"{key} does not fit its header"
            )
    return History.from_contents(described, records)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)

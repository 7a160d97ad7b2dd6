"""Keys and values on a GPU, as plain tensors. The methods are those of `BlockStore`."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._plan import Placement, Source
from .forms import Form, Records, as_record


class TensorStore:
    def __init__(self, form: Form, slabs: int, room: int, device: torch.device) -> None:
        for side in form.sides().values():
            if side.is_quantised:
                raise NotImplementedError(
                    f"the cache's dtype is {side.element}, which has no Triton kernel, and k is on "
                    f"{device}; expected the CPU back end, or a floating dtype"
                )
        self.form, self.slabs, self.room, self.device = form, slabs, room, device
        with torch.inference_mode(False):  # they must stay writable when that mode ends
            self._k, self._v = (
                torch.empty(
                    slabs, form.heads, room, x.dim, dtype=getattr(torch, x.element), device=device
                )
                for x in form.sides().values()
            )

    def source(self, placement: Placement, first_row: int = 0) -> Source:
        return Source(self._k[:, :, first_row:], self._v[:, :, first_row:], placement)

    def write(self, placement: Placement, k: Tensor, v: Tensor, first_keys: int) -> None:
        rows = slice(first_keys - placement.dropped, first_keys - placement.dropped + k.shape[2])
        self._k[:, :, rows], self._v[:, :, rows] = k.detach(), v.detach()

    def read(self, rows: range, framework_name: str) -> tuple[Tensor, Tensor]:
        k, v = (
            x[:, :, rows.start : rows.stop].to(getattr(torch, side.given), copy=True)
            for x, side in ((self._k, self.form.k), (self._v, self.form.v))
        )
        return k, v

    def grow(self, room: int, used: int) -> "TensorStore":
        return self.gathered(range(self.slabs), [range(used)], room)

    def gathered(self, slabs: Any, spans: list[range], room: int) -> "TensorStore":
        found = TensorStore(self.form, len(slabs), room, self.device)
        for old, new in ((self._k, found._k), (self._v, found._v)):
            end = 0
            for span in spans:
                new[:, :, end : end + len(span)] = old[list(slabs), :, span.start : span.stop]
                end += len(span)
        return found

    def part(self, slabs: slice, heads: slice, rows: range) -> "TensorStore":
        found = copy.copy(self)
        found._k, found._v = (x[slabs, heads, rows.start : rows.stop] for x in (self._k, self._v))
        return found

    def records(self, rows: int) -> Records:
        return {"k": as_record(self._k[:, :, :rows]), "v": as_record(self._v[:, :, :rows])}

    def restore(self, records: Records) -> None:
        for name, x in (("k", self._k), ("v", self._v)):
            x[:, :, : records[name].shape[2]] = torch.tensor(records[name]).view(x.dtype)

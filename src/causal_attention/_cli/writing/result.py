"""The result, as rows of text or as an array file."""

from collections.abc import Iterator

import numpy as np

from ...learn.exercise import head_name
from ..paths import suffix
from .files import replacing


def text_lines(output: np.ndarray, decimals: int) -> Iterator[str]:
    """`[1.0000 0.0000]` per row, under a `# head 0` comment if there are several heads."""
    template = f"[{_row_template(output, decimals, ' ')}]\n"
    for index in np.ndindex(output.shape[:-2]):
        if output.size > output[index].size:
            yield f"# {head_name(index)}\n"
        for row in output[index]:
            yield template.format(*row.tolist())


def _csv_lines(output: np.ndarray, decimals: int) -> Iterator[str]:
    template = _row_template(output, decimals, ",") + "\n"
    for row in output.reshape(-1, output.shape[-1]):
        yield template.format(*row.tolist())


def _row_template(output: np.ndarray, decimals: int, separator: str) -> str:
    return separator.join([f"{{:z.{decimals}f}}"] * output.shape[-1])  # z: never -0.0000


def write_output(path: str, output: np.ndarray, decimals: int) -> None:
    kind = suffix(path)
    with replacing(path) as file:
        if kind == ".npy":
            np.save(file, output)
        elif kind == ".npz":
            np.savez(file, out=output)
        elif kind == ".safetensors":
            from safetensors.numpy import save

            file.write(save({"out": np.ascontiguousarray(output)}))
        else:
            lines = (_csv_lines if kind == ".csv" else text_lines)(output, decimals)
            file.writelines(map(str.encode, lines))

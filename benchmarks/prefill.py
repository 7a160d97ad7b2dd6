"""Plain causal attention over a whole prompt."""

import statistics
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import peers
import torch
from harness import OURS, THREADS, milliseconds, print_table, race
from machine import extra_megabytes, race_with_limit
from shapes import ENCODERS, HEADLINE, LONG, Shape

from causal_attention import attention, bidirectional, set_num_threads

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data" / "real"


def against_peers() -> None:
    rows, ratios = [], []
    for shape in HEADLINE:
        inputs = shape.inputs()
        contestants = peers.checked(partial(attention, *inputs), peers.all_causal(*inputs))
        times, limit = race_with_limit(contestants)
        share = {name: shape.operations() / time / limit for name, time in times.items()}
        best = min((name for name in times if name != OURS), key=times.__getitem__)
        ratios.append(times[best] / times[OURS])
        of_limit = [f"{limit / 1e9:.0f}", f"{share[OURS]:.0%}", f"{share[best]:.0%}"]
        rows.append([shape, *map(milliseconds, times.values()), f"{ratios[-1]:.2f}x", *of_limit])
    header = ["Shape", *times, "Speed-up", "Limit, GFLOP/s", "Our share", "Best peer's"]
    print_table(
        "Prefill, ms (targets: 1.5x; of the limit, 60% at 128 tokens and 85% from 2,048)",
        header,
        rows,
    )
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean: {mean:.2f}x (target: 2x; with AVX-512, 2.3x)")


def encoders() -> None:
    rows = []
    for shape in ENCODERS:
        inputs = shape.inputs()
        ours = partial(attention, *inputs, mask=bidirectional())
        times = race(peers.checked(ours, peers.all_bidirectional(*inputs)))
        best = min(time for name, time in times.items() if name != OURS)
        rows.append([shape, *map(milliseconds, times.values()), f"{best / times[OURS]:.2f}x"])
    print_table("Bidirectional, ms (target: 1.5x)", ["Shape", *times, "Speed-up"], rows)


def cliffs() -> None:
    def work(q: np.ndarray, k: np.ndarray) -> float:
        return Shape(*q.shape[:2], k.shape[1], *q.shape[2:]).operations()

    base, grouped = Shape(1, 12, 12, 1024, 64), Shape(1, 16, 4, 1024, 128)
    round_case, wide_case = base.inputs(), base._replace(dim=128).inputs()
    cases = {f"{n:,} tokens": (base._replace(tokens=n).inputs(), round_case) for n in (1001, 1031)}
    for dim in (32, 80, 96, 256):
        cases[f"dim {dim}"] = (
            base._replace(dim=dim).inputs(),
            round_case if dim < 96 else wide_case,
        )
    for group in (3, 7):
        cases[f"group of {group}"] = (grouped._replace(heads=4 * group).inputs(), grouped.inputs())
    for name, plain in (("dim 64", round_case), ("dim 128", grouped.inputs())):
        views = [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in plain]
        cases[f"token-major views, {name}"] = (views, plain)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        cases[dtype.__name__] = (base.inputs(dtype=dtype), round_case)
    for path in sorted(REAL_DATA.glob("*.npz")):
        with np.load(path) as file:
            real = [np.tile(file[name], (8, 1, 1, 1)) for name in "qkv"]
        cases[path.stem] = (real, Shape(8, real[0].shape[1], *real[1].shape[1:]).inputs())

    rows = []
    for name, (odd, usual) in cases.items():
        times = race({"odd": partial(attention, *odd), "usual": partial(attention, *usual)})
        cost = (times["odd"] / work(*odd[:2])) / (times["usual"] / work(*usual[:2]))
        rows.append([name, f"{cost - 1:+.0%}"])
    title = "Time per operation against the nearest round case (targets: +15%; half types +10%)"
    print_table(title, ["Case", "Change"], rows)


def overheads() -> None:
    tiny = Shape(1, 1, 1, 8, 8).inputs()
    contestants = peers.checked(partial(attention, *tiny), {"PyTorch": peers.pytorch(*tiny)})
    contestants["tensors"] = partial(attention, *map(torch.from_numpy, tiny))
    small = {name: time * 1e6 for name, time in race(contestants).items()}

    def on_threads(threads: int) -> None:
        set_num_threads(threads)
        attention(*inputs)

    inputs = LONG.inputs()
    scaling = race({"one": partial(on_threads, 1), "two": partial(on_threads, 2)})
    set_num_threads(THREADS)
    setup = f"""
        import causal_attention, shapes
        causal_attention.set_num_threads({THREADS})
        inputs = shapes.Shape(1, 1, 1, 65536, 64).inputs()
    """
    extra = extra_megabytes(setup, "causal_attention.attention(*inputs)") - 65536 * 64 * 4 / 1e6
    rows = [
        [
            f"1 x 1 x 8 x 8 call on {kind}",
            f"{small[name]:.1f} us, {small[name] / small['PyTorch']:.2f}x PyTorch's",
            "at most 1.5x",
        ]
        for name, kind in ((OURS, "NumPy arrays"), ("tensors", "tensors"))
    ]
    rows += [
        [f"Two threads over one, {LONG}", f"{scaling['one'] / scaling['two']:.2f}x", "1.85x"],
        ["Memory beyond inputs and output, 65,536 tokens", f"{extra:.1f} MB", "under 32 MB"],
    ]
    print_table("Overheads", ["Measure", "Result", "Target"], rows)


def main() -> None:
    against_peers()
    encoders()
    cliffs()
    overheads()

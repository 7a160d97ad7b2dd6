"""Forward plus backward, in PyTorch and JAX."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import OURS, THREADS, check_agreement, milliseconds, print_table, race
from machine import extra_megabytes, race_with_limit
from shapes import HEADLINE, LONG, Shape

from causal_attention import attention, causal

PEER = "PyTorch"
VARIANTS = {
    "dropout 0.1": (Shape(1, 12, 12, 2048, 64), 0.1, None),
    "window of 512": (LONG, 0.0, {"window": 512}),
    "documents of 400": (LONG, 0.0, {"documents": torch.arange(LONG.tokens) // 400}),
}


def steps(shape: Shape, dropout: float = 0.0, pattern: Any = None) -> dict[str, Callable[[], Any]]:
    inputs = [torch.from_numpy(x).requires_grad_() for x in shape.inputs()]
    grad_out = inputs[0].detach().flip(2)
    dense = pattern and torch.from_numpy(causal(**pattern).to_dense(shape.tokens, shape.tokens))[0]
    theirs = partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=dense, dropout_p=dropout, is_causal=not pattern,
        enable_gqa=shape.heads != shape.kv_heads,
    )  # fmt: skip

    def ours(*inputs: torch.Tensor) -> torch.Tensor:
        return attention(*inputs, mask=causal(**pattern or {}), dropout=dropout)

    def step(call: Any) -> Any:
        return torch.autograd.grad(call(*inputs), inputs, grad_out)

    return {OURS: partial(step, ours), PEER: partial(step, theirs)}


def check_gradients(contestants: dict[str, Callable[[], Any]]) -> None:
    for gradients in zip(*(step() for step in contestants.values()), strict=True):
        check_agreement(dict(zip(contestants, gradients, strict=True)))


def plain() -> None:
    rows, ratios = [], []
    for shape in (*HEADLINE, Shape(1, 4, 1, 4096, 64)):
        contestants = steps(shape)
        check_gradients(contestants)
        times, limit = race_with_limit(contestants, rounds=5)
        ratios.append(times[PEER] / times[OURS])
        share = 3.5 * shape.operations() / times[OURS] / limit
        rows.append(
            [shape, *map(milliseconds, times.values()), f"{ratios[-1]:.2f}x", f"{share:.0%}"]
        )
    title = "Forward plus backward, ms"
    print_table(title, ["Shape", *times, "Speed-up", "Share of the limit"], rows)
    mean = statistics.geometric_mean(ratios[: len(HEADLINE)])
    print(f"\nGeometric mean of the first four: {mean:.2f}x (target 2.1x)")


def variants() -> None:
    rows = []
    for name, (shape, dropout, pattern) in VARIANTS.items():
        check_gradients(steps(shape, 0.0, pattern))  # the two draw different dropout masks
        times = race(steps(shape, dropout, pattern), rounds=3)
        setup = f"""
            import torch, training
            torch.set_num_threads({THREADS})
            for warm_up in training.steps(training.Shape(1, 1, 1, 8, 8)).values():
                warm_up()
            steps = training.steps(*training.VARIANTS[{name!r}])
        """
        memory = [f"{extra_megabytes(setup, f'steps[{who!r}]()'):,.0f}" for who in times]
        speed_up = f"{times[PEER] / times[OURS]:.1f}x"
        rows.append([name, shape, *map(milliseconds, times.values()), speed_up, *memory])
    header = ["Case", "Shape", *times, "Speed-up", "Our peak MB", "PyTorch's"]
    print_table("Forward plus backward with options, ms (target: 3x)", header, rows)


def after_a_product() -> None:
    inputs = [torch.from_numpy(x) for x in HEADLINE[1].inputs()]
    matrix = torch.randn(1024, 1024)
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(200):
        after = bool(turn % 2)
        _ = matrix @ matrix if after else attention(*inputs)
        start = time.perf_counter()
        attention(*inputs)
        times[after].append(time.perf_counter() - start)
    change = statistics.median(times[True]) / statistics.median(times[False]) - 1
    print(f"\nStraight after a PyTorch matrix product, median time: {change:+.0%} (target +15%)")


def under_jit() -> None:
    import jax

    def step(call: Any, inputs: Any) -> Callable[[], Any]:
        gradient = jax.jit(jax.grad(lambda *x: (call(*x) ** 2).sum(), (0, 1, 2)))
        return lambda: jax.block_until_ready(gradient(*inputs))

    rows = []
    for shape in (HEADLINE[1], HEADLINE[2], LONG._replace(tokens=4096)):
        inputs = [jax.numpy.asarray(x) for x in shape.inputs()]
        theirs = partial(jax.nn.dot_product_attention, is_causal=True)
        contestants = {OURS: step(attention, inputs)}
        contestants["JAX"] = step(theirs, [x.swapaxes(1, 2) for x in inputs])
        for ours, other in zip(*(call() for call in contestants.values()), strict=True):
            check_agreement({OURS: ours, "JAX": other.swapaxes(1, 2)})
        times = race(contestants, rounds=3)
        rows.append(
            [shape, *map(milliseconds, times.values()), f"{times['JAX'] / times[OURS]:.1f}x"]
        )
    print_table(
        "Forward plus backward under jit, ms (target: 2x)", ["Shape", *times, "Speed-up"], rows
    )


def jax_overheads() -> None:
    import jax

    from causal_attention.compat import dot_product_attention

    def jitted(function: Any, *arrays: Any, **options: Any) -> Callable[[], Any]:
        call = jax.jit(partial(function, **options))
        return lambda: call(*arrays).block_until_ready()

    def tokens_first(shape: Shape) -> list[Any]:
        return [jax.numpy.asarray(x).swapaxes(1, 2) for x in shape.inputs()]

    long, band = Shape(1, 4, 4, 4000, 64), causal(window=300).to_dense(4000, 4000)[None]
    mask, bias = jax.numpy.asarray(band), jax.numpy.where(band, 0, -jax.numpy.inf)
    cases = [
        ("causal", Shape(1, 1, 1, 2, 2), (), {"is_causal": True}),
        ("causal", Shape(1, 2, 2, 8, 16), (), {"is_causal": True}),
        ("window of 300", long, (), {"local_window_size": (299, 0)}),
        ("the same as a mask", long, (None, mask), {}),
        ("the same as a bias", long, (bias,), {}),
    ]
    rows = []
    for name, shape, dense, options in cases:
        contestants = {
            who: jitted(function, *tokens_first(shape), *dense, **options)
            for who, function in (
                (OURS, dot_product_attention),
                ("JAX", jax.nn.dot_product_attention),
            )
        }
        check_agreement({who: call() for who, call in contestants.items()})
        times = race(contestants)
        speed_up = f"{times['JAX'] / times[OURS]:.2f}x"
        rows.append([name, shape, *map(milliseconds, times.values()), speed_up])
    title = "The drop-in's forward pass under jit, ms (target for tiny calls: 0.5x)"
    print_table(title, ["Case", "Shape", *times, "Speed-up"], rows)


def main() -> None:
    plain()
    variants()
    after_a_product()
    under_jit()
    jax_overheads()

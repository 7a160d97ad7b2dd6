"""Ring attention on 1 and 2 ranks of one thread each, over gloo on loopback: time and memory."""

import os
import resource
import socket
import sys
import tempfile
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import OURS, check_agreement, milliseconds, print_table

from causal_attention import attention
from causal_attention.distributed import ring_attention, shard

HEADS, DIM = 8, 64
PASSES = {"forward": False, "forward and backward": True}
SAMPLE_STRIDE = 61  # of the tokens whose results are compared


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from the parent's
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def own_input(tokens: int, seed: int, backward: bool) -> torch.Tensor:
    """This rank's shard, a head at a time, so that no rank ever holds the whole."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.empty(1, HEADS, len(shard(torch.arange(tokens), axis=0)), DIM)
    for head in x[0]:
        head.copy_(shard(torch.randn(tokens, DIM, generator=generator)))
    return x.requires_grad_(backward)


def serve(rank: int, ranks: int, store: str, tokens: int, backward: bool, pipe: Connection) -> None:
    """Answers each True with one timed call. One rank runs plain `attention`."""
    torch.set_num_threads(1)
    names = (name for _, name in socket.if_nameindex())
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in names if name.startswith("lo"))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        out = (attention if ranks == 1 else ring_attention)(*inputs)
        return [out, *torch.autograd.grad(out, inputs, inputs[2])] if backward else [out]

    call([own_input(64, seed, backward) for seed in range(3)])  # loads the code
    idle = peak_bytes()
    inputs = [own_input(tokens, seed, backward) for seed in range(3)]
    positions = shard(torch.arange(tokens), axis=0)
    chosen = positions % SAMPLE_STRIDE == 0
    sample = torch.stack([x.detach()[0][:, chosen] for x in call(inputs)], -1).transpose(0, 1)
    pipe.send((peak_bytes() - idle, positions[chosen].numpy(), sample.numpy()))
    while pipe.recv():
        dist.barrier()
        start = time.perf_counter()
        call(inputs)
        pipe.send(time.perf_counter() - start)
    dist.destroy_process_group()


class Ranks:
    """Fresh processes, so that the peak of their memory belongs to this row."""

    def __init__(self, ranks: int, store: Path, tokens: int, backward: bool) -> None:
        context = get_context("spawn")
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = (rank, ranks, store.as_uri(), tokens, backward, theirs)
            self._processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        peaks, positions, samples = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.peak = max(peaks)
        order = torch.cat([torch.from_numpy(x) for x in positions]).argsort()
        self.sample = torch.cat([torch.from_numpy(x) for x in samples])[order]

    def time_one_call(self) -> float:
        for pipe in self._pipes:
            pipe.send(True)
        return max(pipe.recv() for pipe in self._pipes)

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send(False)
        for process in self._processes:
            process.join()


def measure(tokens: int, backward: bool, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        one, two = (Ranks(n, Path(folder, f"store{n}"), tokens, backward) for n in (1, 2))
        check_agreement({OURS: two.sample, "one rank": one.sample})
        turns = [(one.time_one_call(), two.time_one_call()) for _ in range(rounds)]
        one.stop()
        two.stop()
    alone, together = map(min, zip(*turns, strict=True))
    speed = [milliseconds(alone), milliseconds(together), f"{alone / together:.2f}x"]
    return [*speed, f"{one.peak / 1e6:.0f}", f"{two.peak / 1e6:.0f}"]


def main(rounds: int = 5, tokens: int = 16_384) -> None:
    print_table(
        f"Ring attention: {HEADS} heads x {tokens:,} tokens x {DIM}, float32, one thread a rank "
        "(target: 1.8x). Peak memory is per rank, with the inputs and without the idle process",
        ["Pass", "1 rank, ms", "2 ranks, ms", "Speed-up", "1 rank, MB", "2 ranks, MB"],
        [[name, *measure(tokens, backward, rounds)] for name, backward in PASSES.items()],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

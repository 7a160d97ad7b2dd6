"""Real ranks on loopback that stay up and run one function after another."""

import datetime
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds; only a hang on a very busy machine comes near it
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


class World:
    def __init__(self, ranks, folder):
        self.ranks, self._folder, self._starts = ranks, folder, 0
        self._processes, self._pipes = [], []

    def run(self, function, *arguments, ranks=None):
        """What `function(*arguments)` returns on each rank. A failure restarts the world."""
        if not self._processes:
            self._start()
        pipes = self._pipes if ranks is None else [self._pipes[rank] for rank in ranks]
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            return [self._answer(pipe) for pipe in pipes]
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        # PyTorch is imported once for all worlds, with what its profiler and checkpoints load.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["causal_attention.distributed", "pytest", "torch._dynamo", "torch._inductor.config"]
        )
        self._starts += 1
        store = (self._folder / f"store{self._starts}").as_uri()
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            arguments = (rank, self.ranks, store, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _answer(self, pipe):
        rank = self._pipes.index(pipe)
        assert pipe.poll(PATIENCE), f"rank {rank} hangs"
        failure, result = pipe.recv()
        assert failure is None, f"rank {rank} failed:\n{failure}"
        return result


def _serve(rank, ranks, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


def inputs(tokens, keys=None, dtype=torch.float64, batch=2, heads=4, kv_heads=2):
    """The same whole q, k and v on every rank."""
    generator = torch.Generator().manual_seed(tokens)
    keys = tokens if keys is None else keys
    shapes = (batch, heads, tokens, 8), (batch, kv_heads, keys, 8), (batch, kv_heads, keys, 5)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes
    ]

"""causal_attention.h for ctypes, so that tests can call the library as a C program would."""

import ctypes
import threading
from ctypes import CFUNCTYPE, POINTER, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

from causal_attention import get_library

OK, INVALID, NO_MEMORY, STOPPED = range(4)
ALL = 2**63 - 1
TYPES = [None, "float64", "float32", "float16", "bfloat16", "int64", "int32", "bool"]
GROUPED = {"q8_0": 9, "q4_0": 10}

Job = CFUNCTYPE(None, c_void_p, c_int32)
Run = CFUNCTYPE(None, c_void_p, c_int32, Job, c_void_p)
Stop = CFUNCTYPE(c_int, c_void_p)
Team = c_int64 * 48


class Array(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("type", c_int32), ("shape", c_int64 * 4), ("strides", c_int64 * 4)
    )  # fmt: skip


def describe(x):
    missing = 4 - x.ndim
    return Array(
        x.ctypes.data,
        TYPES.index(x.dtype.name),
        x.shape + (1,) * missing,
        x.strides + (0,) * missing,
    )


def grouped(x, name):
    """Floats in one of ggml's types: the bytes, their description, and their values."""
    groups = x.reshape(*x.shape[:3], -1, 32)
    most = 127 if name == "q8_0" else 7
    scales = (np.abs(groups).max(-1, keepdims=True) / most).astype(np.float16)
    integers = np.nan_to_num(groups / scales).round().clip(-most - 1, most).astype(np.int8)
    values = (integers * scales.astype(np.float32)).reshape(x.shape)
    if name == "q4_0":
        integers = (integers[..., :16] + 8) | (integers[..., 16:] + 8) << 4
    rows = np.concatenate([scales.view(np.int8), integers], -1).reshape(*x.shape[:3], -1)
    rows = rows.swapaxes(1, 2).copy().swapaxes(1, 2)  # token-major, as llama.cpp has them
    return rows, Array(rows.ctypes.data, GROUPED[name], x.shape, rows.strides), values


class Sized(ctypes.Structure):
    """Takes NumPy's arrays, and keeps them alive."""

    def __init__(self, **given):
        self.given = given
        fields = {n: describe(x) if isinstance(x, np.ndarray) else x for n, x in given.items()}
        super().__init__(**{"size": ctypes.sizeof(self), **fields})


def _of(kind, names):
    return [(name, kind) for name in names.split()]


class Call(Sized):
    _fields_ = (
        ("size", c_size_t),
        *_of(Array, "q k v out lse stats"),
        *_of(c_int64, "shift ahead window keep_first"),
        *_of(Array, "start stop mask"),
        ("scale", POINTER(c_double)),
        ("softcap", c_double),
        *_of(Array, "alibi bias sinks key_counts query_starts pages page_starts"),
        ("precision", c_int32),
        ("reserved", c_void_p),
    )


class Gradients(Sized):
    _fields_ = (("size", c_size_t), *_of(Array, "out lse q k v sinks bias"))


class Threads(Sized):
    _fields_ = (
        ("size", c_size_t), ("count", c_int32), ("run", Run), ("team", POINTER(Team)),
        ("stop", Stop), ("context", c_void_p),
    )  # fmt: skip


library = ctypes.CDLL(get_library())
library.ca_forward.argtypes = POINTER(Call), POINTER(Threads)
library.ca_backward.argtypes = POINTER(Call), POINTER(Gradients), POINTER(Threads)
library.ca_lower_mask.argtypes = POINTER(Array), POINTER(Array), POINTER(Threads)
library.ca_free_mask.argtypes = (POINTER(Array),)
library.ca_message.restype = library.ca_version.restype = ctypes.c_char_p


def message():
    return library.ca_message().decode()


def call_for(q, k, v, **fields):
    out = np.full((*q.shape[:3], v.shape[3]), np.nan, q.dtype)
    return Call(**{"q": q, "k": k, "v": v, "out": out, **fields})


def forward(q, k, v, threads=None, **fields):
    call = call_for(q, k, v, **fields)
    assert library.ca_forward(call, threads) == OK, message()
    return call.given["out"]


def backward(q, k, v, grad_out, threads=None, learns=(), **fields):
    """The gradients of q, k, v and whatever it `learns`."""
    wide = np.promote_types(q.dtype, np.float32)
    call = call_for(q, k, v, stats=np.empty((*q.shape[:3], 2), wide), **fields)
    assert library.ca_forward(call, None) == OK, message()
    found = {name: np.full(call.given[name].shape, np.nan, wide) for name in ("k", "v", *learns)}
    found = {"q": np.full_like(q, np.nan), **found}
    assert library.ca_backward(call, Gradients(out=grad_out, **found), threads) == OK, message()
    return list(found.values())


class CountingThreads:
    """Stands for a machine of `count` cores, by giving each thread a clock of its own.

    The library asks `stop` before each piece of work. There a thread is charged for its last piece,
    and the thread whose clock is furthest behind goes on. `cost()` prices the piece just done.
    """

    def __init__(self, count, cost=lambda: 1):
        self.cost, self.time, self.pieces, self.asked_for = cost, 0, 0, 1
        self.clocks, self.turn, self.own = {}, threading.Condition(), threading.local()
        self.threads = Threads(count=count, run=Run(self._run), stop=Stop(self._stop))

    def _run(self, _, count, job, argument):
        def serve(thread):
            self.own.thread, self.own.has_begun = thread, False
            self._wait_for_turn()
            job(argument, thread)
            with self.turn:
                self._charge()
                self.time = max(self.time, self.clocks.pop(thread))
                self.turn.notify_all()

        self.asked_for, self.clocks = count, dict.fromkeys(range(count), self.time)
        workers = [threading.Thread(target=serve, args=(i,)) for i in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    def _stop(self, _):
        self.pieces += 1
        if self.clocks:
            with self.turn:
                self._charge()
            self._wait_for_turn()
        return 0

    def _charge(self):
        self.clocks[self.own.thread] += self.cost() if self.own.has_begun else 0
        self.own.has_begun = True

    def _wait_for_turn(self):
        with self.turn:
            self.turn.notify_all()
            self.turn.wait_for(lambda: min(self.clocks, key=self.clocks.get) == self.own.thread)

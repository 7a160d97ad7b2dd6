"""The kernel runs on the threads of an OpenMP runtime that is already loaded, and loads none."""

import ctypes.util
import sys

import pytest
from support import PRELUDE, python_output

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

COUNTING = """
threads = lambda: set(os.listdir("/proc/self/task"))
ca.set_num_threads(2)
"""


def test_alone_it_loads_no_runtime():
    source = "ca.attention(x, x, x); print('omp.so' in open('/proc/self/maps').read())"
    if python_output("import numpy; print('omp.so' in open('/proc/self/maps').read())") == "True":
        pytest.skip("this NumPy loads one itself")
    assert python_output(PRELUDE + source) == "False"


@pytest.mark.parametrize("torch_first", [True, False])
def test_it_shares_pytorchs_threads_whichever_is_imported_first(torch_first):
    source = """
ca.attention(x[0, :1], x[0, :1], x[0, :1])
before = threads()
expected = ca.attention(x, x, x)
own = threads() - before
import time, torch
torch.set_num_threads(2)
torch.ones(10**6).sum()
every = threads()
others = every - own - {str(os.getpid())}
busy = lambda ids: sum(int(open(f"/proc/self/task/{n}/schedstat").read().split()[0]) for n in ids)
print(len(own))
for q in (x, torch.from_numpy(x)):
    time.sleep(0.3)
    worked, idled = busy(others), busy(own)
    is_right = (np.asarray(ca.attention(q, q, q)) == expected).all()
    time.sleep(0.1)
    print(is_right and busy(others) > worked and busy(own) == idled and threads() == every)
"""
    first = "import torch; torch.set_num_threads(2); torch.ones(10**6).sum()" * torch_first
    own_threads, *shares = python_output(first + PRELUDE + COUNTING + source).split()
    assert own_threads == "0" or not torch_first
    assert shares == ["True", "True"]


def test_a_call_with_work_for_few_threads_ends_none_of_pytorchs():
    source = """
import torch
torch.set_num_threads(16)
q, k, large = torch.ones(1, 9, 1, 64), torch.ones(1, 3, 500, 64), torch.ones(10**6)
seen = []
for _ in range(4):
    ca.attention(q, k, k)
    large.add_(1)
    seen.append(frozenset(os.listdir("/proc/self/task")))
print(len(set(seen)))
"""
    assert python_output(PRELUDE + source, OMP_WAIT_POLICY="passive") == "1"


@pytest.mark.skipif(not ctypes.util.find_library("omp"), reason="needs LLVM's OpenMP runtime")
def test_llvms_own_entry_points_which_windows_takes():
    source = """
import ctypes.util
from causal_attention import _openmp as openmp
from causal_attention._backends import cpu
expected = ca.attention(x, x, x)
llvm = openmp.runtime_in(ctypes.CDLL(ctypes.util.find_library("omp")))
cpu.runtime = lambda: llvm._replace(gnu_parallel=0)
before = threads()
print((ca.attention(x, x, x) == expected).all(), len(threads() - before))
"""
    assert python_output(PRELUDE + COUNTING + source) == "True 1"


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_fork_after_a_call_on_pytorchs_threads(can_pause):
    source = f"""
import signal, torch
from causal_attention import _openmp as openmp
expected = ca.attention(x, x, x)
if not {can_pause}:
    openmp.runtime().library.omp_pause_resource_all = None  # as in GCC 8 and older
if os.fork() == 0:
    signal.alarm(60)
    if {can_pause}:
        torch.ones(10**7).sum()
    os._exit(0 if (ca.attention(x, x, x) == expected).all() else 1)
print(os.wait()[1], (ca.attention(x, x, x) == expected).all())
"""
    assert python_output(PRELUDE + COUNTING + source) == "0 True"


def test_a_first_import_in_the_fork_of_a_threaded_process():
    source = """
    import os, signal, torch
    torch.set_num_threads(2)
    torch.ones(10**7).sum()
    if os.fork() == 0:
        signal.alarm(60)
        import numpy as np, causal_attention as ca
        ca.set_num_threads(2)
        x = np.ones((4, 300, 32), np.float32)
        is_right = (ca.attention(x, x, x) == 1).all()
        os._exit(0 if os.fork() == 0 or (os.wait()[1] == 0 and is_right) else 1)
    print(os.wait()[1])
    """
    assert python_output(source) == "0"


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GNU's OpenMP runtime")
def test_a_fork_after_another_library_has_started_a_runtime():
    source = """
import ctypes, signal
expected = ca.attention(x, x, x)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if (ca.attention(x, x, x) == expected).all() else 1)
print(os.wait()[1])
"""
    assert python_output(PRELUDE + COUNTING + source) == "0"

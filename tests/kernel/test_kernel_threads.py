"""The kernel's threads in someone else's process: concurrent calls, fork, Ctrl-C and exit."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PRELUDE, assert_same_bits, python_output, random_inputs, run_python

from causal_attention import attention
from causal_attention._library import INSTRUCTION_SETS

# These start a process, which picks its own build.
once = pytest.mark.parametrize("build", INSTRUCTION_SETS[-1:], indirect=True)


def test_concurrent_calls_agree():
    inputs = [random_inputs(seed, 300, 300, 32, heads=2) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: attention(*arrays), inputs))
    for result, arrays in zip(results, inputs, strict=True):
        assert_same_bits(result, attention(*arrays))


@once
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_the_same_result():
    source = """
ca.set_num_threads(2)
expected = ca.attention(x, x, x)
if os.fork() == 0:
    os._exit(0 if (ca.attention(x, x, x) == expected).all() else 1)
print(os.wait()[1], (ca.attention(x, x, x) == expected).all())
"""
    assert python_output(PRELUDE + source) == "0 True"


@once
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_call_that_has_released_the_gil(threads):
    source = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
ca.set_num_threads({threads})
ca.attention(x, x, x)
threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
try:
    ca.attention(endless, endless, endless[:, :1])
except KeyboardInterrupt:
    print(ca.attention(x, x, x).shape)
"""
    assert python_output(PRELUDE + source) == "(4, 300, 32)"


@once
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_are_kept_for_the_next_call_and_sleep_until_then():
    source = """
import time
ca.attention(x[:1, :1], x[:1, :1], x[:1, :1])
threads = lambda: set(os.listdir("/proc/self/task"))
before = threads()
ca.set_num_threads(3)
ca.attention(x, x, x)
started = threads() - before
ca.attention(x, x, x)
time.sleep(0.3)
states = {open(f"/proc/self/task/{n}/stat").read().rpartition(")")[2].split()[0] for n in started}
print(len(started), threads() - before == started, states)
"""
    assert python_output(PRELUDE + source) == "2 True {'S'}"


@once
def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_call():
    source = """
import time
def work():
    while True:
        ca.attention(x, x, x)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
"""
    result = run_python(PRELUDE + source)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_callers_subnormals_survive():
    attention(*random_inputs(0, 300, 300, 32, heads=4))
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.uint32) != 0

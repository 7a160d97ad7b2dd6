"""Living in someone else's process: threads, fork, signals, floating-point mode, imports."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, peak_growth, python_output, random_inputs, run_python

from causal_attention import attention, get_num_threads, set_num_threads
from causal_attention._backends import cpu
from causal_attention._threads import cgroup_quotas

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")

PRELUDE = """
import os, threading, numpy as np, causal_attention as ca
x = np.random.default_rng(0).standard_normal((4, 300, 32), np.float32)
endless = np.broadcast_to(x[0, 0], (3_000_000, 32))  # hours of work
"""


def test_the_thread_count_can_be_set():
    set_num_threads(3)
    assert get_num_threads() == 3
    for bad, error in ((0, ValueError), (10**6, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="n is"):
            set_num_threads(bad)
    assert get_num_threads() == 3


@linux_only
def test_an_affinity_of_one_cpu_gives_one_thread():
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    assert python_output(PRELUDE + pin + "print(ca.get_num_threads())", OMP_NUM_THREADS="8") == "1"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, [1]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("2:cpu:/host/only", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, [1]),
        ("2:cpuacct,cpu:/", {f"cpu,cpuacct/cpu.cfs_{x}_us": "9" for x in ("quota", "period")}, [1]),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas_are_found(tmp_path, membership, files, quotas):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quotas(tmp_path / "membership", tmp_path) == quotas


def test_concurrent_calls_agree():
    inputs = [random_inputs(seed, 300, 300, 32, heads=2) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: attention(*arrays), inputs))
    for result, arrays in zip(results, inputs, strict=True):
        assert_same_bits(result, attention(*arrays))


def test_a_forked_child_gets_the_same_result():
    source = """
ca.set_num_threads(2)
expected = ca.attention(x, x, x)
if os.fork() == 0:
    os._exit(0 if (ca.attention(x, x, x) == expected).all() else 1)
print(os.wait()[1], (ca.attention(x, x, x) == expected).all())
"""
    assert python_output(PRELUDE + source) == "0 True"


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_call_that_has_released_the_gil(threads):
    source = f"""
ca.set_num_threads({threads})
threading.Timer(0.5, lambda: print("running", flush=True)).start()
try:
    ca.attention(endless, endless, endless[:, :1])
except KeyboardInterrupt:
    print(ca.attention(x, x, x).shape)
"""
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", restore + PRELUDE + source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == "(4, 300, 32)\n"
        finally:
            child.kill()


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


WASTEFUL = """
from causal_attention._backends import cpu
lean = cpu.forward
cpu.forward = lambda plan, q, source, *rest: (source.k.copy(), lean(plan, q, source, *rest))
"""


@linux_only
@pytest.mark.parametrize("broken", [False, True])
def test_long_rows_need_little_memory_beyond_inputs_and_outputs(broken):
    setup = PRELUDE + "k = np.ones((65536, 64), np.float32)\nca.set_num_threads(2)\nca.attention\n"
    assert (peak_growth(setup + WASTEFUL * broken, "ca.attention(k[:1024], k, k)") > 8) == broken


@linux_only
def test_a_paged_step_needs_memory_for_the_pages_in_use_only():
    setup = """
pool, long = ca.PagedKVCache(600_000), np.ones((1, 500_000, 1), np.float32)
ids = [pool.add() for _ in range(2001)]
pool.attend(long, long, long, ids[:1], mask=ca.causal(window=1))
new = long[:, :2001]
"""
    assert peak_growth(PRELUDE + setup, "pool.attend(new, new, new, ids)") < 10


@linux_only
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


def test_the_instruction_set_can_be_forced_down_but_not_up():
    source = "from causal_attention._backends import cpu; print(cpu.INSTRUCTION_SET)"
    lowest = cpu.runnable_builds()[0]
    assert python_output(source, CAUSAL_ATTENTION_ISA=lowest) == lowest
    assert (
        "CAUSAL_ATTENTION_ISA is 'avx9'" in run_python(source, CAUSAL_ATTENTION_ISA="avx9").stderr
    )


def test_numpy_calls_import_no_other_library():
    source = """
import sys
ca.merge([ca.KVCache().attend(x, x, x, mask=ca.causal(window=3), return_lse=True)])
print({"torch", "jax", "triton", "ml_dtypes", "rich", "safetensors"} & set(sys.modules))
"""
    assert python_output(PRELUDE + source) == "set()"


def test_public_modules_are_reached_without_their_own_import():
    source = "print(ca.transformers.register.__name__, hasattr(ca, 'absent'))"
    assert python_output(PRELUDE + source) == "register False"

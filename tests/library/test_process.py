"""Living in someone else's process: thread counts, memory, imports."""

import sys

import pytest
from support import PRELUDE, peak_growth, python_output, run_python

from causal_attention import get_num_threads, set_num_threads
from causal_attention._library import INSTRUCTION_SETS
from causal_attention._threads import cgroup_quotas

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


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


@linux_only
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


def test_the_instruction_set_can_be_forced_down_but_not_up():
    source = "from causal_attention import _library; print(_library.INSTRUCTION_SET)"
    lowest = INSTRUCTION_SETS[0]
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

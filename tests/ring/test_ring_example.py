import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ring_world import LOOPBACK, PATIENCE

EXAMPLE = Path(__file__).parents[2] / "examples" / "ring_attention.py"


@pytest.mark.slow
def test_the_example_trains_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options.split(), EXAMPLE],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"loss (\S+), in one process (\S+)", result.stdout)
    ring, alone = ([float(loss) for loss in column] for column in zip(*lines, strict=True))
    assert ring == pytest.approx(alone, abs=1e-5)
    assert ring[-1] < ring[0]

"""Trains on two nodes under torchrun, kills the second after an epoch, and runs both again.

usage: two_nodes.py OUTPUT FLAGS...     It prints the first node's two logs.
"""

import subprocess
import sys
import time
from pathlib import Path

import psutil


def start(rank, output, flags):
    nodes = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", "--master-port=29500"]
    train = ["-m", "dien_batch", "train", f"--output={output}", *flags]
    return psutil.Popen(
        [sys.executable, "-m", "torch.distributed.run", *nodes, *train],
        stderr=sys.stdout if rank == 0 else subprocess.DEVNULL,
    )


if __name__ == "__main__":
    output, flags = Path(sys.argv[1]), sys.argv[2:]
    first, second = (start(rank, output, flags) for rank in (0, 1))
    while not (output / "checkpoint.pt").exists():
        assert first.poll() is None
        time.sleep(0.005)
    for process in [*second.children(recursive=True), second]:
        process.kill()
    assert first.wait(60) != 0
    assert not (output / "run.json").exists()
    assert [node.wait(120) for node in [start(rank, output, flags) for rank in (0, 1)]] == [0, 0]

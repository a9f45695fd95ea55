"""Expert parallelism between real processes under torchrun, which share GPUs if there are few."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import parallel_ranks
import pytest
import torch

HERE = Path(__file__).parent
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
}
WORLDS = [
    pytest.param(device, ranks, transport, marks=[pytest.mark.gpu] if device == "cuda" else [])
    for device, ranks in (("cpu", 2), ("cuda", 2), ("cuda", 4))
    for transport in parallel_ranks.transports_on(device)
]
NAMES = [*(function.__name__ for function in parallel_ranks.SCENARIOS), "outlives_a_dead_peer"]


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return subprocess.run(
        ["timeout", "-k", "40", "240", *launcher, *options, *map(str, command)],
        env=os.environ | LOOPBACK_ONLY,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


@functools.cache
def launch(device, ranks):
    with tempfile.TemporaryDirectory() as folder:
        result = torchrun(ranks, HERE / "parallel_ranks.py", device, folder)
        print(result.stdout)
        paths = [Path(folder, f"{rank}.json") for rank in range(ranks)]
        return [json.loads(path.read_text()) if path.exists() else {} for path in paths]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("device", "ranks", "transport"), WORLDS)
def test_every_rank(device, ranks, transport, name):
    if device == "cpu" and name.startswith("is_captured"):
        pytest.skip("needs a CUDA GPU")
    for rank, outcomes in enumerate(launch(device, ranks)):
        outcome = outcomes.get(f"{transport} {name}", "it did not get this far")
        assert outcome is None, f"rank {rank}: {outcome}"


def test_the_example_checks_its_own_results():
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    result = torchrun(ranks, HERE.parents[1] / "examples/distributed/expert_parallel.py")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("largest difference from the whole layer") == ranks

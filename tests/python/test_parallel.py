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


def assert_passed(saved, ranks, name):
    for rank in ranks:
        outcome = saved[rank].get(name, "it did not get this far")
        assert outcome is None, f"rank {rank}: {outcome}"


@pytest.mark.parametrize("name", [function.__name__ for function in parallel_ranks.SCENARIOS])
@pytest.mark.parametrize(("device", "ranks", "transport"), WORLDS)
def test_every_rank(device, ranks, transport, name):
    if device == "cpu" and name.startswith("is_captured"):
        pytest.skip("needs a CUDA GPU")
    assert_passed(launch(device, ranks), range(ranks), f"{transport} {name}")


@pytest.mark.parametrize(("device", "ranks", "transport"), WORLDS)
def test_the_ranks_that_outlive_a_peer(device, ranks, transport):
    saved, survivors = launch(device, ranks), set(range(ranks)) - {1}
    assert_passed(saved, survivors, f"{transport} outlives_a_dead_peer")
    if transport == parallel_ranks.transports_on(device)[-1]:
        assert_passed(saved, survivors, f"{transport} sees_a_death_within_a_call")


def test_the_example_checks_its_own_results():
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    result = torchrun(ranks, HERE.parents[1] / "examples/distributed/expert_parallel.py")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("largest difference from the whole layer") == ranks

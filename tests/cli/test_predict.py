"""`rafter predict` on single operators. The models' accuracy is `rafter validate`'s to test."""

import csv
import io
import math

import pytest
from command import refusal, report, run

OPERATORS = ("gemm", "attention", "moe", "stream", "chain", "decompress")
GPUS = "a100,h100,h100-pcie,h200,h20,b100,b200,b300,gb200,gb10,rtx-5080,rtx-5090,rtx-pro-6000"
LAYER = "moe --tokens 4096 --experts 256 --top-k 8 --hidden 7168 --intermediate 2048 --dtype fp8"


def rows(line):
    return report("predict", *line.split())["results"]


@pytest.mark.parametrize("op", OPERATORS)
def test_every_gpu_gets_a_time_and_advice(op):
    results = rows(f"{op} --gpu {GPUS}")
    assert {row["gpu"] for row in results} == set(GPUS.split(","))
    assert all(0 < row["predicted_us"] < math.inf and row["advice"] for row in results)


@pytest.mark.parametrize("op", OPERATORS)
def test_csv_has_the_times_of_json(op):
    table = list(csv.DictReader(io.StringIO(run("predict", op, "--format", "csv").stdout)))
    assert [float(row["predicted_us"]) for row in table] == [r["predicted_us"] for r in rows(op)]


def test_the_operator_follows_from_the_options():
    assert rows("--m 16 --n 64 --k 64") == rows("gemm --m 16 --n 64 --k 64")
    assert rows("--m 16 --n 64 --k 64 --inner 8") == rows("chain --m 16 --n 64 --k 64 --inner 8")
    assert rows("triad --bytes 1MiB") == rows("stream --kind triad --bytes 1048576")


def test_a_gemm_turns_from_memory_to_the_tensor_cores():
    few, many = rows("gemm --gpu h100 --m 1,8192 --n 8192 --k 8192")
    assert (few["limit"], many["limit"]) == ("memory", "tensor")
    assert 128 < few["tipping_m"] < 512
    assert many["flops"] == pytest.approx(2 * 8192**3)
    assert f"from M = {few['tipping_m']}" in few["advice"]


def test_fp4_has_the_16_bit_rate_on_hopper_and_tmem_is_of_sm_100_alone():
    h100, b200, gb10 = rows("gemm --gpu H100,b200,GB10 --m 8192 --n 8192 --k 8192 --dtype nvfp4")
    assert [row["product"] for row in (h100, b200, gb10)] == ["bf16", "nvfp4", "nvfp4"]
    assert h100["tflops"] < 989 < b200["tflops"]
    assert "runs at the bf16 rate" in h100["advice"]
    assert ("tmem_us" in b200, "tmem_us" in gb10) == (True, False)


def test_swap_ab_saves_more_where_the_tensor_cores_are_weaker():
    h100, h20 = rows("gemm --gpu h100,h20 --m 16 --n 7168 --k 8192")
    assert (h100["swap_tensor_gain"], h20["swap_tensor_gain"]) == pytest.approx((1.6, 4), rel=0.02)


def test_attention_has_its_stages_schedules_and_variants():
    document = report("predict", "attention", "--heads", 8, "--head-dim", 128, "--q-len", 4096)
    qk, _, pv = document["stages"]
    assert qk["gflops"] == pv["gflops"] == pytest.approx(2 * 8 * 128 * 4096**2 / 1e9)
    cycles = [row["cycles"] for row in document["schedules"]]
    assert cycles == sorted(cycles)
    assert document["results"][0]["schedule"] == document["schedules"][0]["name"]
    assert any("FP8" in row["name"] and row["speed"] > 1 for row in document["variants"])


def test_all_to_all_sends_a_token_once_to_each_gpu_that_it_visits():
    (row,) = rows(f"{LAYER} --gpu h100 --gpus 8")
    visits = 1 - math.comb(224, 8) / math.comb(256, 8)
    megabytes = 7 * 4096 * 7168 * 2 * visits / 1e6
    assert (row["link_mb"], row["network_mb"]) == pytest.approx((megabytes, 0))
    assert row["all_to_all_us"] == pytest.approx(2 * (5 + megabytes * 1e3 / (450 * 0.8)))
    assert row["serial_us"] == pytest.approx(row["all_to_all_us"] + row["experts_us"])


def test_the_network_starts_beyond_the_domain():
    inside, beyond = rows(f"{LAYER} --gpu gb200 --gpus 72,144")
    assert inside["network_mb"] == 0 < beyond["network_mb"]
    assert beyond["all_to_all_us"] > 3 * inside["all_to_all_us"]
    longer = max(inside["all_to_all_us"], inside["experts_us"])
    assert longer <= inside["overlapped_us"] == inside["predicted_us"] < inside["serial_us"]
    assert rows(f"{LAYER} --gpu gb200 --gpus 144 --domain 144")[0]["network_mb"] == 0


def test_one_chunk_overlaps_nothing():
    (row,) = rows(f"{LAYER} --gpus 8 --chunks 1")
    assert row["overlapped_us"] == pytest.approx(row["serial_us"])


def test_compression_pays_only_behind_a_slow_link():
    near, far = rows("decompress --gpu b200 --bytes 1GiB --ratio 4 --link-gb-per-s 0,16")
    assert near["gain"] < 1
    assert (far["limit"], far["input_ceiling_gb_per_s"]) == ("input", 64)
    assert far["gain"] == pytest.approx(4, rel=0.02)


def test_a_gpu_that_cannot_run_a_case_is_named():
    document = report("predict", *f"{LAYER} --gpu h100,gb10 --gpus 16".split())
    assert [row["gpu"] for row in document["results"]] == ["h100"]
    assert any(note.startswith("Left out on gb10") for note in document["notes"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("conv", "must be one of gemm, attention"),
        ("gemm --m 1 --n 8", "--k is missing"),
        ("gemm --gpu h900", '"h900" is no known GPU'),
        ("gemm --kernels mine", "one of vendor, rafter"),
        ("attention --heads 6 --kv-heads 4 --head-dim 64 --q-len 1", "a divisor of the 6 heads"),
        ("stream --bytes 3furlongs", "as in 4096, 64KiB or 1.5GB"),
        ("stream --bytes nan", "as in 4096"),
        (f"{LAYER} --gpus 512", "cannot share 256 experts"),
        (f"{LAYER} --gpu gb10 --gpus 16", "give --"),
    ],
)
def test_refusals(line, words):
    assert words in refusal("predict", *line.split())

"""`rafter probe`: its usage, and its figures, both recorded and fresh, against known ones."""

import csv
import json
from pathlib import Path

import pytest
from command import refusal, report, run

RECORDED = sorted((Path(__file__).parents[2] / "data/probes").glob("*/"))


def listed(*names):
    return [row["probe"] for row in report("probe", *names, "--list")["results"]]


@pytest.mark.parametrize(
    ("names", "probes"),
    [
        ("wgmma", ["wgmma_latency", "wgmma_throughput"]),
        ("Mem-BW", ["mem_bw"]),
        ("exp,l2_map,exp", ["l2_map", "exp"]),
        ("m*latency", ["mma_latency", "mem_latency"]),
    ],
)
def test_probes_are_chosen_by_name_first_word_or_pattern(names, probes):
    assert listed(names) == probes


def test_bad_usage_is_explained(tmp_path):
    message = refusal("probe", "mem,dram", cwd=tmp_path)
    assert '"dram" is not a probe' in message
    assert all(name in message for name in listed())
    assert '--budget-ms is "0"' in refusal("probe", "--budget-ms", "0", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("names", "code"), [((), 0), (("mem",), 1)])
def test_without_a_gpu_it_says_why_and_writes_nothing(tmp_path, names, code):
    done = run("probe", *names, "--format", "json", cwd=tmp_path)
    assert done.returncode == code
    assert "need a GPU" in done.stderr
    assert json.loads(done.stdout)["results"] == []
    assert not list(tmp_path.iterdir())


@pytest.fixture(
    scope="module",
    params=[*RECORDED, pytest.param(None, marks=pytest.mark.gpu)],
    ids=lambda folder: folder.name if folder else "fresh",
)
def folder(request, tmp_path_factory):
    if request.param:
        return request.param
    fresh = tmp_path_factory.mktemp("probes")
    if not report("probe", "--results", fresh, gpu=True)["results"]:
        pytest.skip("needs a GPU")
    return fresh


def entries(folder):
    return json.loads((folder / "probes.json").read_text())["probes"]


def rows(folder, probe, **wanted):
    entry = entries(folder)[probe]
    if entry["status"] == "skipped":
        pytest.skip(entry["reason"])
    with (folder / f"{probe}.csv").open() as file:
        return [r for r in csv.DictReader(file) if all(r[k] == str(v) for k, v in wanted.items())]


def figure(folder, probe, column, **wanted):
    (row,) = rows(folder, probe, **wanted)
    return float(row[column])


def headline(folder, probe, words):
    (found,) = (row for row in entries(folder)[probe]["summary"] if words in row["figure"])
    return found["value"]


@pytest.fixture
def hopper(folder):
    name = entries(folder)["exp"]["environment"]["gpu"]
    if not {"H100", "H200"} & set(name.split()):
        pytest.skip("the known figures are those of an H100 or H200")
    return folder


def test_the_manifest_describes_every_file(folder):
    assert set() < set(entries(folder)) <= set(listed())
    for probe, entry in entries(folder).items():
        assert (folder / f"{probe}.csv").exists() == (entry["status"] == "measured")
        if entry["status"] == "measured":
            assert entry["rows"] == len(rows(folder, probe))
            assert {"gpu", "driver", "cuda", "commit", "clocks"} <= set(entry["environment"])


@pytest.mark.parametrize(
    ("source", "cycles"),
    [("shared", [18, 20, 24, 32, 64, 128]), ("registers", [13, 13, 16, 32, 64, 128])],
)
def test_pipelined_wgmma_costs_its_arithmetic_or_its_feed(hopper, source, cycles):
    form = {"dtype": "fp16", "accumulator": "fp32", "sparsity": "dense", "a_source": source}
    found = rows(hopper, "wgmma_latency", mode="pipelined", **form)
    assert [float(row["cycles"]) for row in found] == pytest.approx(cycles, rel=0.03)


def test_the_widest_wgmma_reaches_each_dtypes_peak(hopper):
    found = rows(hopper, "wgmma_throughput", n=256, a_source="registers")
    assert found
    for row in found:
        peak = 4096 * int(row["k"]) / 16
        assert float(row["flops_per_sm_clock"]) == pytest.approx(peak, rel=0.03)
        product = peak * int(row["sms"]) * int(row["clock_mhz"]) / 1e6
        assert float(row["tflops"]) == pytest.approx(product, rel=0.05)


@pytest.mark.parametrize(
    ("tier", "published", "tolerance"),
    [("shared", 29, 0.03), ("l1", 40.7, 0.1), ("l2", 263, 0.15), ("hbm", 658, 0.25)],
)
def test_latencies_are_near_the_published_ones(hopper, tier, published, tolerance):
    cycles = figure(hopper, "mem_latency", "cycles", tier=tier, access="index")
    assert cycles == pytest.approx(published, rel=tolerance)


def test_an_sm_has_its_documented_rates(hopper):
    for tier in "shared", "l1":
        rate = figure(hopper, "mem_bw", "bytes_per_sm_clock", tier=tier, access="read", sms=1)
        assert rate == pytest.approx(128, rel=0.03)
    assert headline(hopper, "exp", "exp2") == pytest.approx(16, rel=0.03)


def test_the_l2_has_its_size_and_two_partitions(hopper):
    size = headline(hopper, "l2_sweep", "last step")
    assert size == pytest.approx(headline(hopper, "l2_sweep", "driver"), rel=0.15)
    assert headline(hopper, "l2_map", "other") > 1.3 * headline(hopper, "l2_map", "own")


def test_every_decompressed_byte_was_checked(hopper):
    found = rows(hopper, "decompress")
    assert {row["codec"] for row in found} == {"lz4", "snappy", "deflate"}
    for row in found:
        assert row["done_by"] == "sms"
        assert int(row["checked_bytes"]) == int(row["chunks"]) * int(row["chunk_bytes"])

"""rafter validate and rafter fit."""

import csv
import io
import itertools
import os
import random
from pathlib import Path

import pytest
from command import refusal, report, run

ROOT = Path(__file__).parents[2]
MEASURED = Path(os.environ.get("RAFTER_MEASURED", ROOT.parent / "shared/data/measured"))
RECORDED = ["h100", "h200"]  # Built into the command, from data/timings.
VENDOR_FILES = ("gemm", "gemm_nvfp4_b200", "attention", "b200_tcgen05_throughput")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def write_timings(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["m", "n", "k", "time_us"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def predicted_gemms(folder, *options, count=400):
    """Seeded shapes on an H100, each timed at just what the model says."""
    draw = random.Random(1)
    shapes = [{size: int(2 ** draw.uniform(4, 14)) for size in "mnk"} for _ in range(count)]
    path = write_timings(folder / "shapes.csv", shapes)
    done = run("predict", "--shapes", path, "--gpu", "h100", "--format", "csv", *options)
    assert done.returncode == 0, done.stderr
    return [row | {"time_us": float(row["predicted_us"])} for row in rows_of(done.stdout)]


def errors(*arguments):
    return report("validate", *arguments)["results"]


def constants(*arguments):
    rows = report("fit", *arguments)["results"]
    return {(r["architecture"], r["op"], r["family"], r["name"]): r["value"] for r in rows}


def test_the_error_is_a_share_of_the_measured_time(tmp_path):
    rows = [row | {"time_us": 1.25 * row["time_us"]} for row in predicted_gemms(tmp_path)]
    (result,) = errors(write_timings(tmp_path / "t.csv", rows), "--gpu", "NVIDIA H100 80GB HBM3")
    assert (result["gpu"], result["op"], result["rows"]) == ("h100", "gemm", 400)
    assert 160 < result["unseen_rows"] < 240
    assert (result["mape"], result["error"], result["bias"]) == pytest.approx(
        (0.2, 0.2, -0.2), 1e-3
    )


def test_the_fit_finds_the_constants_that_made_the_timings(tmp_path):
    truth = {"latency_us": 5.0, "memory_share": 0.6, "burst_tensor_share": 0.7}
    own = tmp_path / "own.csv"
    lines = [f"1,wgmma,gemm,vendor,{name},{value}" for name, value in truth.items()]
    own.write_text("\n".join(["version,architecture,op,family,name,value", *lines]))
    timings = write_timings(tmp_path / "t.csv", predicted_gemms(tmp_path, "--constants", own))
    fitted = tmp_path / "fitted.csv"
    assert run("fit", timings, "--gpu", "h100", "--output", fitted).returncode == 0

    found = constants(timings, "--gpu", "h100")
    for name, value in truth.items():
        assert found["wgmma", "gemm", "vendor", name] == pytest.approx(value, 0.03)
    assert errors(timings, "--gpu", "h100")[0]["error"] > 0.1
    assert errors(timings, "--gpu", "h100", "--constants", fitted)[0]["error"] < 0.005


def test_unseen_rows_do_not_move_the_fit(tmp_path):
    rows = predicted_gemms(tmp_path, count=60)
    path = tmp_path / "t.csv"
    unseen = [errors(write_timings(path, [row]), "--gpu", "h100")[0]["unseen_rows"] for row in rows]
    before = constants(write_timings(path, rows), "--gpu", "h100")
    for spoiled in (1, 0):
        changed = [
            row | {"time_us": 3 * row["time_us"]} if flag == spoiled else row
            for row, flag in zip(rows, unseen, strict=True)
        ]
        after = constants(write_timings(path, changed), "--gpu", "h100")
        assert (after == before) == bool(spoiled)


def test_the_recorded_timings_meet_their_bars():
    document = report("validate")
    own = [row for row in document["results"] if row["family"] == "rafter"]
    for gpu in RECORDED:
        rows = {row["op"]: row for row in own if row["gpu"] == gpu}
        assert set(rows) == {"gemm", "attention", "moe"}
        assert sum(row["rows"] for row in rows.values()) >= 200
        assert all(row["error"] < 0.08 for row in rows.values()), "record and fit again"
    assert [row["loss"] < 0.05 for row in document["summary"]] == [True] * len(RECORDED)


def test_predicted_trends_follow_the_sweeps():
    points = [row for row in errors("--table", "points") if row["group"].endswith("-trend")]
    assert len({(row["gpu"], row["group"]) for row in points}) == 3 * len(RECORDED)
    for first, second in itertools.pairwise(points):
        if (first["gpu"], first["group"]) == (second["gpu"], second["group"]):
            growth = [second[key] / first[key] for key in ("predicted_us", "measured_us")]
            assert growth[0] == pytest.approx(growth[1], 0.25), second


def test_the_other_models_agree_with_the_probes_and_the_profiler():
    probes = errors("--table", "probes")
    assert {row["model"] for row in probes} == {"wgmma", "softmax", "stream", "decompression"}
    assert all(row["error"] < 0.1 for row in probes)
    limits = errors("--table", "limits")
    agreeing = [row for row in limits if row["predicted_limit"] == row["profiled_limit"]]
    assert len(agreeing) >= 0.8 * len(limits) > 0


def test_a_sweep_over_plans_rates_the_pick(tmp_path):
    path = tmp_path / "plans.csv"
    path.write_text(
        "gpu,m,n,k,kernel,picked,time_us\n"
        "h100,16,4096,4096,sm90-m16n64-k1-swap,0,10\n"
        "h100,16,4096,4096,sm90-m16n64-k2-swap,1,11\n"
        "h100,32,4096,4096,sm90-m32n64-k2-swap,1,12\n"
    )
    (summary,) = report("validate", path)["summary"]
    assert (summary["cases"], summary["loss"], summary["worst_loss"]) == pytest.approx(
        (2, 0.05, 0.1)
    )


@pytest.mark.skipif(not MEASURED.is_dir(), reason="RAFTER_MEASURED names no vendors' timings")
def test_the_vendors_timings_meet_their_bars_and_match_the_summary():
    results = errors(",".join(str(MEASURED / f"{name}.csv") for name in VENDOR_FILES))
    summary = {(row["source"], row["gpu"]): row["error"] for row in errors()}
    assert len(results) == 10
    for row in results:
        assert row["error"] < row["bar"]
        assert summary[row["source"], row["gpu"]] == pytest.approx(row["error"], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "text", "words"),
    [
        ("validate", "m,n,k,time_us\n1,2,3,4\n", "line 2: gpu is missing"),
        ("validate", "gpu,m,n,k\nh100,1,2,3\n", "no measured time"),
        ("validate", "gpu,m,n,k,time_us\nv100,1,2,3,4\n", 'line 2: "v100" is no known GPU'),
        ("validate", "gpu,m,n,k,time_us\nh100,1,2,3,0\n", 'line 2: time_us is "0"'),
        ("validate", "gpu,ABLayout,CTAGroup,M,N,MedianCycles\nh100,SS,1,64,64,9\n", "tcgen05"),
        ("fit", "gpu,m,n,k,time_us\nh100,1,2,3,4\n", "nothing to fit"),
    ],
)
def test_bad_timings_are_refused_with_their_cause(command, text, words):
    assert words in refusal(command, "--file", "-", input=text)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("2,wgmma,gemm,vendor,latency_us,3", "version"),
        ("1,wgmma,gemm,vendor,latency,3", "latency_us"),
        ("1,wgmma,gemm,vendor,memory_share,7", "value"),
    ],
)
def test_bad_constants_are_refused(tmp_path, row, words):
    path = tmp_path / "constants.csv"
    path.write_text(f"version,architecture,op,family,name,value\n{row}\n")
    for command in ("validate", "fit"):
        assert words in refusal(command, "--constants", path)


def test_timings_are_never_overwritten(tmp_path):
    path = write_timings(tmp_path / "t.csv", predicted_gemms(tmp_path, count=60))
    before = path.read_bytes()
    assert "is an input" in refusal("fit", path, "--gpu", "h100", "--output", path)
    assert path.read_bytes() == before

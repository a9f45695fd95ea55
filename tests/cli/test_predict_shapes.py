import csv
import io
import json
import os
import subprocess

import pytest
from command import COMMAND, refusal, report, run

CLEAN = (
    "gpu,op,dtype,m,n,k,time_us\n"
    "h100,gemm,bf16,16,4096,4096,15.25\n"
    "b200,gemm,nvfp4,128,4096,14336,310.5\n"
    "h200,gemm,fp8,2048,16384,4096,792.44\n"
)


def predict(text, *options):
    done = run("predict", "--shapes", "-", "--format", "csv", *options, input=text)
    assert done.returncode == 0, done.stderr
    return list(csv.DictReader(io.StringIO(done.stdout)))


def test_rows_come_back_in_order_with_the_time_of_a_single_case():
    rows = predict(CLEAN)
    for row, given in zip(rows, csv.DictReader(io.StringIO(CLEAN)), strict=True):
        assert list(row.items())[:7] == list(given.items())
        options = [f"--{key}={given[key]}" for key in ("gpu", "dtype", "m", "n", "k")]
        (single,) = report("predict", *options)["results"]
        assert float(row["predicted_us"]) == pytest.approx(single["predicted_us"], rel=1e-5)


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(",", ";").replace(".", ",").replace("16384", "16.384").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.upper().encode(),
        ("My kernels, March\n\n" + CLEAN.replace("\n", "\n,,,,,,\n")).encode(),
        CLEAN.replace("time_us", "Time (µs)").replace("4096", "4096.0").encode("latin-1"),
    ],
)
def test_a_messy_file_gives_the_same_bytes(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data)
    done = run("predict", "--shapes", tmp_path / "shapes.csv", "--format", "csv")
    assert done.stdout == run("predict", "--shapes", "-", "--format", "csv", input=CLEAN).stdout


def test_operators_may_share_a_file_and_other_columns_are_kept():
    text = "note,k,n,m,heads,head_dim,q_len\n-2.5,64,32,8,,,\n=1+1,,,,8,64,512\n"
    gemm, attention = predict(text, "--gpu", "h100")
    assert (gemm["note"], attention["note"]) == ("-2.5", "'=1+1")
    (single,) = report("predict", "--heads=8", "--head-dim=64", "--q-len=512")["results"]
    assert float(attention["predicted_us"]) == pytest.approx(single["predicted_us"], rel=1e-5)
    assert "affect the predictions: note." in run("predict", "--shapes", "-", input=text).stdout


def test_a_result_can_be_read_again():
    first = run("predict", "--shapes", "-", "--format", "csv", input=CLEAN).stdout
    assert run("predict", "--shapes", "-", "--format", "csv", input=first).stdout == first


def test_the_gpu_option_replaces_the_files_and_drops_its_times():
    rows = predict(CLEAN, "--gpu", "h100,b200")
    assert [row["gpu"] for row in rows] == ["h100", "b200"] * 3
    assert [row["time_us"] for row in rows] == ["15.25", "", "", "310.5", "", ""]


def test_the_ranking_has_the_furthest_rows_of_many():
    times = [1000 + i * 7919 % 1009 for i in range(1000)]
    text = "name,m,n,k,time_us\n" + "".join(
        f'"a ""{i}""",4096,4096,4096,{time}\n' for i, time in enumerate(times)
    )
    document = report("predict", "--shapes", "-", "--top", 5, input=text)
    assert [row["time_us"] for row in document["results"]] == times
    assert [row["time_us"] for row in document["ranking"]] == sorted(times)[:-6:-1]
    first = document["ranking"][0]
    assert (first["rank"], first["name"]) == (1, f'a "{times.index(max(times))}"')
    assert first["distance"] == pytest.approx(first["time_us"] / first["limit_us"])


def test_a_row_without_a_kernel_says_why():
    text = "gpu,heads,head_dim,q_len\nh100,8,4000,64\nh100,8,64,64\n"
    refused, fine = predict(text, "--kernels", "rafter")
    assert (refused["predicted_us"], fine["not_predicted"]) == ("", "")
    assert "4000" in refused["not_predicted"]
    assert float(fine["predicted_us"]) > 0


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("h900,gemm,bf16,1,8,8,1", 'line 5: "h900" is no known GPU'),
        ("h100,gemm,bf16,1.000,8,8,1", 'line 5: m is "1.000"; it must be written as 1 or as 1000'),
        ("h100,gemm,bf16,1,8,8,n/a", 'line 5: time_us is "n/a"'),
        ("h100,gemm,bf16,1,8,8,1,5", "line 5 has 8 cells"),
        ("h100,conv,bf16,1,8,8,1", 'line 5: op is "conv"'),
    ],
)
def test_a_bad_row_leaves_no_partial_result(tmp_path, row, words):
    (tmp_path / "out.csv").write_text("old")
    for output in ("-", tmp_path / "out.csv"):
        options = ("--shapes", "-", "--format", "csv", "--output", output)
        assert words in refusal("predict", *options, input=CLEAN + row)
    assert (tmp_path / "out.csv").read_text() == "old"


def test_the_input_is_not_overwritten(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text(CLEAN)
    assert "is an input" in refusal("predict", "--shapes", path, "--output", path)


def test_json_can_be_written_beside_a_table(tmp_path):
    done = run("predict", "--shapes", "-", "--json", tmp_path / "all.json", input=CLEAN)
    assert "by their distance from the limit" in done.stdout
    assert len(json.loads((tmp_path / "all.json").read_text())["results"]) == 3


def peak_kib(path, rows):
    """The command's largest resident size, as it starts to print its result."""
    path.write_text("m,n,k,time_us\n" + "128,4096,4096,20.5\n" * rows)
    with subprocess.Popen(
        [COMMAND, "predict", "--shapes", path, "--gpu", "h100", "--format", "csv"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    ) as process:
        process.stdout.readline()
        with open(f"/proc/{process.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert sum(1 for _ in process.stdout) == rows
    return peak


def test_memory_does_not_grow_with_the_rows(tmp_path):
    """The peak varies by about 1 MiB from run to run. The larger result has 17 MB."""
    assert peak_kib(tmp_path / "many.csv", 300_000) < peak_kib(tmp_path / "few.csv", 30_000) + 4096


def test_rows_that_threads_share_keep_their_order_and_their_own_results():
    """Five batches' worth, with refusals among them and one row that fills a batch by itself."""
    cases = ["h100,fp8,16,512,512", "h100,bf16,900,4096,64", "h100,nvfp4,1,64,8"]

    def predicted(names):
        rows = (f"{name},{cases[i % 3]}\n" for i, name in enumerate(names))
        options = ("--shapes", "-", "--kernels", "rafter")
        return report("predict", *options, input="name,gpu,dtype,m,n,k\n" + "".join(rows))

    alone = predicted("abc")["results"]
    assert [row["not_predicted"] is None for row in alone] == [True, True, False]
    names = [f"row{i}" for i in range(10_000)]
    names[3000] = "\\" * 200_000
    assert predicted(names)["results"] == [
        alone[i % 3] | {"name": name} for i, name in enumerate(names)
    ]

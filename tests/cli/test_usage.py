import re
import shlex

import pytest
from command import TINY_GEMM, refusal, report, run


@pytest.mark.parametrize(
    "words",
    [
        "",
        "check",
        "bench",
        "bench gemm",
        "bench attention",
        "bench moe",
        "facts",
        "roofline",
        "predict --shapes",
        "report",
    ]
    + [f"predict {op}" for op in ("gemm", "attention", "moe", "stream", "chain", "decompress")],
)
def test_help_has_an_example_that_uses_listed_options(words):
    done = run(*words.split(), "--help")
    assert (done.returncode, done.stderr) == (0, "")
    text, examples = re.split(r"Examples?:\n", done.stdout)
    assert f"rafter {words}" in examples
    if words not in ("", "bench"):
        assert all(f"  {option} " in text for option in re.findall(r"--[a-z-]+", examples))


def test_version():
    assert re.fullmatch(r"rafter \d+\.\d+\.\d+ \(commit \S+, .*\)\n", run("--version").stdout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chek", '"chek" is not a command'),
        ("bench conv", "must be gemm, attention or moe"),
        ("bench gemm --swep", "did you mean --sweep?"),
        ("bench gemm --m", "--m needs a value"),
        ("bench gemm --m 1 --m 2", "--m is given twice"),
        ("bench gemm --m 1 16", "separate a list's values by commas"),
        ("bench gemm --m 1 --n 8", "--k is missing"),
        ("bench gemm --m 0 --n 8 --k 16", '--m is "0"; it must be a whole number from 1'),
        ("bench gemm --m 1,,2 --n 8 --k 16", '--m is ""'),
        ("bench gemm --m 1.5 --n 8 --k 16", '--m is "1.5"'),
        ("bench gemm --m 1e99 --n 8 --k 16", '--m is "1e99"'),
        ("bench gemm --m 1 --n 8 --k 232", "a multiple of 16 for nvfp4"),
        ("bench gemm --m 1 --n 8 --k 48 --weight-format mxfp4", "a multiple of 32 for mxfp4"),
        ("bench gemm --mode w4a4 --weight-format mxfp4", "nvfp4 in mode w4a4"),
        ("bench gemm --m 4096 --n 4096 --k 4096", "insist with --backend cpu"),
        ("bench gemm --dtype int8", "one of bf16, fp16, nvfp4, fp8"),
        ("bench gemm --format xml", "one of table, csv, json, markdown"),
        ("bench gemm --backend sm70", '--backend is "sm70"'),
        ("bench gemm --baseline tf32", '--baseline is "tf32"'),
        ("bench gemm --budget-ms -1", '--budget-ms is "-1"'),
        ("bench gemm --preset fast", "one of speed, contest"),
        ("bench gemm --preset speed --shapes x.csv", "give one of them"),
        ("bench gemm --layers x", "give its file with --weights"),
        ("bench gemm --plan sm99", 'no plan matches "sm99"'),
        ("bench attention --weights x", "has no option --weights"),
        ("bench attention --heads 6 --kv-heads 4 --head-dim 64 --q-len 1", "divisor of the 6"),
        ("bench attention --heads 1 --head-dim 60 --q-len 1", "a multiple of 8"),
        ("bench attention --kv-dtype fp16", "fp8, or the dtype of the queries"),
        ("bench attention --causal=maybe", "0, 1, false or true"),
        ("bench moe --experts 4 --top-k 5 --preset decode", "from 1 to 4"),
        ("bench moe --expert-format mxfp4 --hidden 48 --preset decode", "a multiple of 32"),
        ("bench moe --shared-gate --preset decode", "0 without a shared expert"),
        ("check conv", "must be quantize, gemm, attention or moe"),
        ("check --case nothing", '--case is "nothing"'),
    ],
)
def test_bad_usage_is_explained(line, words):
    assert words in refusal(*shlex.split(line))


@pytest.mark.parametrize("command", [TINY_GEMM, ("check",)])
def test_a_forced_gpu_back_end_never_falls_back_to_the_cpu(command):
    for done in run(*command, "--backend", "sm90"), run(*command, env={"RAFTER_BACKEND": "sm80"}):
        assert (done.returncode, done.stdout) == (1, "")
        assert "GPU" in done.stderr


def test_check_runs_the_cases_that_it_lists():
    selection = ("check", "gemm,quantize", "--quick")
    listed = report(*selection, "--list")["results"]
    checked = report(*selection)
    assert {row["op"] for row in listed} == {"gemm", "quantize"}
    assert [row["case"] for row in checked["results"]] == [row["case"] for row in listed]
    assert all(row["result"] == "ok" and row["checked"] > 0 for row in checked["results"])
    skipped = [row for row in checked["summary"] if row["backend"] != "cpu"]
    assert skipped
    assert all(row["passed"] == 0 and "GPU" in row["reason"] for row in skipped)


def test_check_filters_by_name():
    name = report("check", "attention", "--quick", "--list")["results"][0]["case"]
    rows = report("check", "attention", "--backend=cpu", "--case", f"none,{name}")["results"]
    assert [(row["case"], row["plan"]) for row in rows] == [(name, "cpu")]

"""Prints data/validation/limits.csv: how busy Nsight Compute finds the tensor cores, memory and L2
in the longest kernel of a few calls. It needs a GPU, and the right to read its counters.

    python bench/limits.py build/rafter > data/validation/limits.csv
"""

from __future__ import annotations

import argparse
import csv
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

CASES = {
    "gemm": """mode,m,n,k
dense,1,1024,1024
dense,16,7168,16384
dense,128,7168,16384
dense,4096,4096,4096
fp8,16,7168,16384
fp8,4096,4096,8192
w4a16,1,7168,16384
w4a16,2048,4096,4096
""",
    "attention": """batch,heads,kv_heads,head_dim,q_len,kv_len
1,8,2,128,1,1024
16,32,8,128,1,4096
2,16,16,128,4096,4096
""",
}
COUNTERS = {
    "tensor_share": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "memory_share": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_share": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
}
DURATION = "gpu__time_duration.sum"
SIZES = [name for cases in CASES.values() for name in cases.splitlines()[0].split(",")]


def number(text: str) -> float:
    return float(text.replace(",", ""))


def profile(rafter: str, op: str, folder: Path) -> Iterator[dict[str, object]]:
    shapes, log, results = (folder / name for name in ("shapes.csv", "ncu.csv", "bench.json"))
    shapes.write_text(CASES[op])
    ncu = ["ncu", "--metrics", ",".join([DURATION, *COUNTERS.values()]), "--log-file", str(log)]
    ncu += ["--clock-control", "none", "--nvtx", "--nvtx-include", "first_call/"]
    ncu += ["--csv", "--page", "raw", "--print-units", "base"]
    bench = [rafter, "bench", op, "--shapes", str(shapes), "--budget-ms", "0"]
    bench += ["--output", str(results), *(["--baseline", "none"] if op == "gemm" else [])]
    subprocess.run([*ncu, *bench], check=True, stdout=sys.stderr)

    lines = (line for line in log.read_text().splitlines() if line.startswith('"'))
    kernels = (row for row in csv.DictReader(lines) if row["ID"])
    timed = json.loads(results.read_text())["results"]
    for case, result in zip(csv.DictReader(io.StringIO(CASES[op])), timed, strict=True):
        launches = [next(kernels) for _ in result["launches"]]
        longest = max(launches, key=lambda row: number(row[DURATION]))
        shares = {key: round(number(longest[name]) / 100, 3) for key, name in COUNTERS.items()}
        yield {"gpu": result["gpu"], "op": op, "kernel": result["kernel"], **case, **shares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rafter", help="the command")
    rafter = parser.parse_args().rafter
    columns = ["gpu", "op", *SIZES, "kernel", *COUNTERS]
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    with tempfile.TemporaryDirectory() as folder:
        for op in CASES:
            writer.writerows(profile(rafter, op, Path(folder)))


if __name__ == "__main__":
    main()

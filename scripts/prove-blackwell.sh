#!/usr/bin/env bash
# Usage: scripts/prove-blackwell.sh RAFTER_COMMAND FOLDER
# Checks every kernel on this machine's Blackwell GPU against the reference, times the GEMMs and runs
# the probes. Each step leaves a file in the folder, and one that fails does not stop the others.
set -uo pipefail
rafter=$1 folder=$2

case $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -n 1) in
10.*) backend=sm100 presets=dense,fp8 ;;
12.*) backend=sm120 presets=dense ;;
*) echo "prove-blackwell: nvidia-smi finds no GPU of compute capability 10.x or 12.x" >&2 && exit 1 ;;
esac
mkdir -p "$folder" || exit
failed=()

# Usage: step NAME ARGUMENT...   These kernels have never run, so each step has a deadline.
step() {
  echo "=== rafter ${*:2}"
  timeout --foreground 20m "$rafter" "${@:2}" --json "$folder/$1.json" || failed+=("$1")
}

step check check --backend $backend,sm80
step contest bench gemm --backend $backend --preset contest --sweep
step gemm bench gemm --backend $backend --preset $presets
step probe probe --results "$folder/probes"

if ((${#failed[@]})); then
  echo "FAILED: ${failed[*]}. The results so far are in $folder." >&2
  exit 1
fi
echo "Every step passed. The results are in $folder."

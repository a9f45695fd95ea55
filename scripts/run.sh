#!/usr/bin/env bash
# Usage: scripts/run.sh COMMAND EMPTY_FOLDER
# Checks, probes and benchmarks, and writes the report from whatever they left. A step that fails
# does not stop the others, but fails the run at its end.
set -uo pipefail
rafter=$1 results=$2
failed=() inputs=() benches=

step() {
  echo "$rafter $*"
  "$rafter" "$@" && return
  local status=$?
  ((status == 130)) && exit $status # Ctrl-C
  failed+=("$*")
  return $status
}

step check

# Without a GPU, the probes write no folder, and the report passes over the CPU's times.
step probe --results "$results/probes"
[[ -f $results/probes/probes.json ]] && inputs+=(--probes "$results/probes")

# A benchmark that fails may have timed wrong answers, so it stays out of the report.
for operator in gemm attention moe; do
  step bench $operator --json "$results/$operator.json" &&
    benches+=${benches:+,}$results/$operator.json
done
[[ $benches ]] && inputs+=(--bench "$benches")

step report --output "$results/report" "${inputs[@]}"

if ((${#failed[@]})); then
  printf 'FAILED: rafter %s\n' "${failed[@]}" >&2
  exit 1
fi

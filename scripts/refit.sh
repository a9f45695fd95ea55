#!/usr/bin/env bash
# Refits data/constants.csv to Rafter's recorded timings. Given the folder of vendors' timings that
# docs/model.md describes, refits their constants too, and rewrites the summary of their errors.
#
#   scripts/refit.sh [FOLDER]
set -euo pipefail
rafter=$(realpath "${RAFTER_COMMAND:-$(dirname "$0")/../build/rafter}")
folder=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$rafter" fit --output "$scratch/constants.csv"
if [[ -z $folder ]]; then
  cp "$scratch/constants.csv" data/constants.csv
  exit
fi
timings=$folder/gemm.csv,$folder/gemm_nvfp4_b200.csv,$folder/attention.csv
"$rafter" fit "$timings" --constants "$scratch/constants.csv" --output data/constants.csv
"$rafter" validate "$timings,$folder/b200_tcgen05_throughput.csv,$folder/b200_tcgen05_latency.csv" \
  --constants data/constants.csv --by-limit --output data/validation/vendor.csv

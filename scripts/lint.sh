#!/usr/bin/env bash
# Usage: scripts/lint.sh [--format] [FILE or FOLDER...]
# Checks the given sources, or all of them. --format rewrites them instead.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

rewrite=false
if [[ ${1-} == --format ]]; then
  rewrite=true
  shift
fi
for path; do
  [[ -e $path ]] || { echo "lint: $path is not in the repository" >&2 && exit 2; }
done
paths=("$@")

# Prints the chosen sources that match a pattern, whether or not git tracks them yet.
sources() {
  git ls-files --cached --others --exclude-standard -- "${paths[@]}" | grep -E "$1" |
    while read -r file; do [[ ! -f $file ]] || echo "$file"; done || true
}
c_family() { sources '\.(c|h|cu|cuh)$'; }
python_files() { sources '\.pyi?$'; }

if $rewrite; then
  c_family | xargs -r clang-format -i
  python_files | xargs -r ruff check --quiet --select I --fix
  python_files | xargs -r ruff format --quiet
  exit
fi

flags=(-Iinclude -Isrc -Itests -I. -DRAFTER_WITH_CUDA=1)
c_flags=(-std=c11 -D_POSIX_C_SOURCE=200809L)
mapfile -t -O ${#c_flags[@]} c_flags < <(python3 -c '
import importlib.util, sysconfig
print("-isystem" + sysconfig.get_path("include"))
print("-isystem" + importlib.util.find_spec("tvm_ffi").submodule_search_locations[0] + "/include")')

# Headers are checked through the sources that include them.
tidy() {
  xargs -r -P "${JOBS:-$(nproc)}" -I{} clang-tidy --quiet {} -- "${flags[@]}" "$@" 2>&1 |
    sed -E '/^[0-9]+ warnings? generated/d'
}

failed=()
c_family | xargs -r clang-format --dry-run --Werror || failed+=(clang-format)
python_files | xargs -r ruff check --quiet || failed+=("ruff check")
python_files | xargs -r ruff format --quiet --diff || failed+=("ruff format")
[[ -z $(sources '^python/.*\.pyi?$') ]] || mypy python/rafter || failed+=(mypy)
if command -v nvcc >/dev/null; then
  # nvcc may be a link or a wrapper, so ask it where its toolkit is.
  cuda=$(nvcc --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p')
  flags+=(-isystem "$cuda/include" -isystem "$cuda/include/cccl")
  # Blackwell's own files are left to nvcc's warnings: CUTLASS takes a minute to parse for each.
  sources '\.cu$' | { grep -vE '/sm(100a?|120)_[^/]*$' || true; } | tidy -x cuda -std=c++17 --cuda-host-only --cuda-gpu-arch=sm_90a \
    --cuda-path="$cuda" -Wno-unknown-cuda-version -include scripts/clang_intrinsics.h ||
    failed+=("clang-tidy on CUDA")
else
  echo "lint: skipped clang-tidy on CUDA sources, which needs the CUDA toolkit"
fi
sources '\.c$' | tidy "${c_flags[@]}" || failed+=("clang-tidy on C")

if ((${#failed[@]})); then
  printf 'lint: %s failed\n' "${failed[@]}" >&2
  exit 1
fi

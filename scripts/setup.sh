#!/usr/bin/env bash
# Usage: scripts/setup.sh [python] [test] [lint] [inspect] [cutlass] [ccache]
# Installs what is missing, and says so first: the C tools from apt, and each named group of Python
# packages into .venv, at the versions in scripts/requirements. CUTLASS's headers go into .cutlass.
# It changes no other Python environment, and installs neither CUDA nor a driver.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=.venv

say() { echo "setup: $*" >&2; }
fail() { say "$*" && exit 1; }
has() { command -v "$1" >/dev/null; }

apt_install() {
  has apt-get || fail "please install your system's equivalents of these Debian packages: $*"
  local as_root=()
  if ((EUID != 0)); then
    has sudo || fail "please have root run: apt-get install $*"
    as_root=(sudo)
  fi
  say "installing with ${as_root[*]:+sudo }apt-get: $*"
  "${as_root[@]}" apt-get update -qq || say "apt-get update failed; trying the lists that are here"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Usage: links HEADER LIBRARY_FILE
links() {
  printf '#if __has_include(<%s>)\nint main(void) {}\n#endif\n' "$1" |
    "${CC:-cc}" -x c - -o /dev/null "-l:$2" 2>/dev/null
}

install_c_tools() {
  local missing=()
  has "${CC:-cc}" && has c++ || missing+=(build-essential)
  has ninja || missing+=(ninja-build)
  has pkg-config || missing+=(pkg-config)
  has xz || missing+=(xz-utils)
  links jansson.h libjansson.a || missing+=(libjansson-dev)
  links cmocka.h libcmocka.so || missing+=(libcmocka-dev)
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"

  local cmake_version
  cmake_version=$(PATH=$venv/bin:$PATH cmake --version 2>/dev/null | awk 'NR == 1 {print $3}') || true
  printf '3.25\n%s\n' "$cmake_version" | sort --check=quiet --version-sort || pip_install cmake
}

make_venv() {
  [[ -x $venv/bin/pip ]] && return
  has "$python" || apt_install python3 python3-dev python3-venv
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$("$python" --version) is too old; set PYTHON to 3.11 or later"
  "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  say "making $venv from $("$python" -c 'import sys; print(sys.executable)')"
  "$python" -m venv "$venv"
}

# The file through which .venv borrows the folder of another environment's PyTorch.
torch_link() { $venv/bin/python -c 'import site; print(site.getsitepackages()[0] + "/torch.pth")'; }

pip_install() {
  local list=scripts/requirements/$1.txt stamp=$venv/installed-$1.txt
  make_venv
  cmp -s "$list" "$stamp" && return
  say "installing with pip into $venv: $(grep -v '^#' "$list" | xargs)"
  # Hide the borrowed folder, or pip would count its packages and leave out their commands.
  local link status=0
  link=$(torch_link)
  [[ ! -f $link ]] || mv "$link" "$link.hidden"
  $venv/bin/pip install --quiet --disable-pip-version-check --requirement "$list" || status=$?
  [[ ! -f $link.hidden ]] || mv "$link.hidden" "$link"
  ((status == 0)) || fail "pip could not install $list"
  cp "$list" "$stamp"
}

install_extension_needs() {
  pip_install extension
  [[ -f $($venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    apt_install python3-dev
}

# Prints the folder that holds an interpreter's PyTorch, if that is recent enough.
torch_folder() {
  "$1" - 2>/dev/null <<'END'
from importlib.metadata import distribution
torch = distribution("torch")
assert tuple(map(int, torch.version.split(".")[:2])) >= (2, 11)
print(torch.locate_file(""))
END
}

# PyTorch is gigabytes, and the user's build matches their driver. So .venv borrows it if it can.
install_torch() {
  torch_folder $venv/bin/python >/dev/null && return
  local folder
  if folder=$(torch_folder "$python"); then
    say "using the PyTorch in $folder"
    echo "$folder" >"$(torch_link)"
  else
    say "$python has no PyTorch 2.11 or later; the download is about 3 GB"
    rm -f $venv/installed-torch.txt
    pip_install torch
  fi
}

install_cutlass() {
  local list=scripts/requirements/cutlass.txt folder=.cutlass
  cmp -s $list $folder/installed.txt && return
  make_venv
  say "installing with pip into $folder: $(grep -v '^#' $list | xargs)"
  rm -rf $folder
  $venv/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
    --target $folder/package --requirement $list || fail "pip could not install $list"
  mv $folder/package/cutlass_library/source/include $folder
  rm -rf $folder/package
  cp $list $folder/installed.txt
}

# CMake asks for CUTLASS alone, also under pip, where the tests' tools are not wanted.
[[ $* == cutlass ]] || install_c_tools
for group; do
  case $group in
  python) install_extension_needs ;;
  test) install_extension_needs; install_torch; pip_install test ;;
  lint | inspect) pip_install "$group" ;;
  cutlass) install_cutlass ;;
  ccache) has ccache || apt_install ccache ;;
  *) fail "unknown group \"$group\"; choose from python, test, lint, inspect, cutlass and ccache" ;;
  esac
done

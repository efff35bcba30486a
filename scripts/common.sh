# Sourced by the other scripts: steps that set up a Debian or Ubuntu machine, each quick if it has
# been done before.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export PATH="$PWD/.venv/bin:$PATH"
# Lets different checkouts share the compiler's cache.
export CCACHE_BASEDIR="$PWD" CCACHE_NOHASHDIR=1
# The tests start Python hundreds of times.
unset PYTHONDONTWRITEBYTECODE
# The wheel would otherwise get the compiler under another name, and miss that cache.
export CC=${CC:-cc} CXX=${CXX:-c++}

BUILD_PACKAGES=(ccache cmake g++ libboost-dev libcli11-dev libhwy-dev libopenmpi-dev libsodium-dev
                libyaml-cpp-dev ninja-build nlohmann-json3-dev openmpi-bin python3-dev python3-venv)
# llvm-19 has the symbolizer, without which the sanitizers' reports name no functions.
TEST_PACKAGES=(clang-19 dataset-fashion-mnist libclang-rt-19-dev libgmock-dev libgtest-dev llvm-19
               pkg-config)
# clang-tidy 22 is the first to skip system headers, which makes it three times as fast.
LINT_PACKAGES=(clang-format-19 clang-tidy-22)
CLUSTER_PACKAGES=(iproute2 libwrap0 nftables openssh-client)
# From conda-forge: what Horovod 0.28.1 is built for.
HOROVOD_PACKAGES=(python=3.9 'pytorch=2.1.*=cpu*' 'tensorflow=2.15.*=cpu*' 'numpy<2' 'setuptools<70')

announce() {
  printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2
}

install_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  announce "Installing ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# For test/support/cluster.py. Installing the ssh server would open a port of this machine.
prepare_cluster() {
  install_packages "${CLUSTER_PACKAGES[@]}"
  [[ -x build/sshd/usr/sbin/sshd ]] && return 0
  mkdir -p build/sshd
  (cd build/sshd && apt-get download -qq openssh-server 2>/dev/null && dpkg -x ./*.deb .)
}

# Takes a folder, then packages. Does nothing if the folder exists.
install_from_conda_forge() {
  [[ -d $1/bin ]] && return 0
  if ! command -v micromamba >/dev/null; then
    echo "Installing ${*:2} from conda-forge needs micromamba." >&2
    return 1
  fi
  announce "Installing ${*:2} in $1"
  micromamba create --quiet --yes --prefix "$(realpath -m "$1")" --channel conda-forge "${@:2}" >&2
}

install_horovod() {
  : "${HOROVOD_ENVIRONMENT:=build/horovod}"
  install_from_conda_forge "$HOROVOD_ENVIRONMENT" horovod=0.28.1 "${HOROVOD_PACKAGES[@]}"
}

# DeepSpeed would otherwise compile this in its first job, within the job's time limit.
build_deepspeed_extension() {
  announce "Building DeepSpeed's shared-memory extension"
  export DS_ACCELERATOR=cpu TORCH_EXTENSIONS_DIR="$PWD/build/torch_extensions"
  python -c 'from deepspeed.ops.op_builder import ShareMemCommBuilder
ShareMemCommBuilder().load(verbose=False)' >&2
}

# Runs its arguments, if any, while it installs, which takes only one processor.
make_environment() {
  cmp -s scripts/requirements.txt .venv/requirements.txt && { "$@"; return; }
  announce "Installing PyTorch, TensorFlow and the other Python packages in .venv"
  local python=${PYTHON:-/usr/bin/python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "These scripts need Python 3.11 or later. Set PYTHON to one." >&2
    return 1
  fi
  "$python" -m venv .venv
  # Python compiles the few modules that are used when they are first imported.
  pip install --quiet --no-compile -r scripts/requirements.txt &
  local installation=$!
  "$@"
  wait "$installation"
  cp scripts/requirements.txt .venv/
}

# Builds the wheel, again and again in the same folder, and installs it with Horovod's names.
install_roundel() {
  announce "Building the wheel and installing it in .venv"
  rm -rf build/wheels
  # With the flags of the release preset, so that the two share the compiler's cache.
  pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheels \
    --config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON \
    --config-settings=build-dir=build/wheel --config-settings=cmake.define.ROUNDEL_REQUIRE_MPI=ON .
  pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheels bindings/horovod/
  pip install --quiet --no-deps --force-reinstall build/wheels/*.whl
}

build() {
  announce "Building the $1 preset"
  configure "$1"
  NINJA_STATUS='' cmake --build --preset "$1" | { grep -vE '^(Building|Checking|Linking|Creating) ' || true; }
}

configure() {
  cmake --preset "$@" --log-level=WARNING >/dev/null
}

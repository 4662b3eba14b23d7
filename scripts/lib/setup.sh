# shellcheck shell=bash
# What scripts/demo, scripts/test and .ci/run share. Sourcing it moves to the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

# "A|B" installs A unless one of them is present, as a package or as a command. ccache is here from
# the first build, since its arrival would change every command, and so compile everything again.
build_packages=(
  ca-certificates ccache cmake g++ make 'ninja-build|ninja' pkg-config libboost-dev
  libcli11-dev 'libcurl4-openssl-dev|libcurl4-gnutls-dev' libfmt-dev libpcre2-dev libssl-dev
  libutf8proc-dev libxxhash-dev nlohmann-json3-dev
)
venv=${GODWIT_VENV:-$PWD/.venv}

say() { printf '==> %s\n' "$*" >&2; }

is_present() {
  local name
  for name in ${1//|/ }; do
    if command -v "$name" >/dev/null ||
      dpkg-query -W -f='${db:Status-Status}\n' "$name" 2>/dev/null | grep -qx installed; then
      return 0
    fi
  done
  return 1
}

install_packages() {
  local package missing=() as_root=()
  for package; do
    is_present "$package" || missing+=("${package%%|*}")
  done
  ((${#missing[@]} > 0)) || return 0

  if ! command -v apt-get >/dev/null; then
    say "No apt here, so going on in the hope that you have the equivalents of: ${missing[*]}"
    return 0
  fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      say "As root, run this and then try again: apt-get install ${missing[*]}"
      return 1
    fi
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive
    apt-get -qq -o DPkg::Lock::Timeout=300)
  # One broken third-party source fails the update, though the packages may be there all the same.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# install_vulkan PACKAGE...: the shader compiler, the headers and those named. Ubuntu 22.04 has no
# glslc, which only leaves the back end out.
install_vulkan() {
  install_packages glslc libvulkan-dev "$@" || say "Going on without the Vulkan back end"
}

# install_python ARGUMENT...: `uv pip install` into .venv. An environment that GODWIT_VENV names is
# used as it is.
install_python() {
  if [[ -n ${GODWIT_VENV:-} ]]; then
    [[ -x $venv/bin/python ]] && return 0
    say "GODWIT_VENV: $venv is not a Python environment"
    return 1
  fi
  local uv=$venv/uv/bin/uv
  if [[ ! -x $uv ]]; then
    install_packages python3-venv
    python3 -m venv "$venv/uv"
    "$venv/uv/bin/pip" install --quiet uv==0.13.15
  fi
  # Where the system's Python is too old for the oracles, as on Ubuntu 22.04, uv fetches another.
  [[ -x $venv/bin/python ]] || "$uv" venv --quiet --allow-existing --python '>=3.11' "$venv"
  # A cache of our own keeps the trimmed llama.cpp out of the user's other environments.
  "$uv" pip install --cache-dir "${XDG_CACHE_HOME:-$HOME/.cache}/godwit/uv" \
    --python "$venv/bin/python" "$@"
}

# The toolkit's installer does not put nvcc on the PATH.
find_nvcc() {
  if ! command -v nvcc >/dev/null && [[ -x /usr/local/cuda/bin/nvcc ]]; then
    PATH=$PATH:/usr/local/cuda/bin
  fi
  command -v nvcc >/dev/null
}

# configure CMAKE_OPTION...: keeps the generator of a build/ that is already there.
configure() {
  install_packages "${build_packages[@]}"
  CMAKE_GENERATOR=Ninja cmake -B build --log-level=WARNING "$@"
}

# A compiler may need 1 GB or more, so memory limits the jobs as well as cores.
build_jobs() {
  awk -v cores="$(nproc)" '/^MemTotal/ { n = int($2 / 1500000) + 1; print n < cores ? n : cores }' \
    /proc/meminfo
}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}

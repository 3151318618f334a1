# shellcheck shell=bash
# Gets what the scripts need. Sourced, with the project's root as the current folder.

# shellcheck disable=SC2034  # Read by the scripts that source this file.
readonly GUEST_PACKAGES=(qemu-system-x86 busybox-static cpio kmod xz-utils iproute2
  ibverbs-providers librdmacm1)
readonly VENV=$PWD/target/venv
PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin

die() {
  printf '%s\n' "${0##*/}: $1" "${@:2}" >&2
  exit 1
}

# is_installed PACKAGE[:COMMAND]: the command will do, wherever it came from.
is_installed() {
  [[ $1 == *:* ]] && command -v "${1#*:}" >/dev/null && return
  [[ $(dpkg-query -W -f '${db:Status-Status}' "${1%:*}" 2>/dev/null) == installed* ]]
}

# require_packages PACKAGE[:COMMAND]...: installs Debian's packages, or says how to.
require_packages() {
  local entry missing=() as_root=()
  for entry in "$@"; do
    is_installed "$entry" || missing+=("${entry%:*}")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "${0##*/}: going on without apt; it needs the like of Debian's ${missing[*]}" >&2
    return
  fi
  ((EUID == 0)) || as_root=(sudo -n)
  "${as_root[@]}" true 2>/dev/null || die "missing packages: ${missing[*]}" "Get them with:" \
    "  sudo $PWD/scripts/lib/install-packages ${missing[*]}"
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" scripts/lib/install-packages "${missing[@]}" >&2
}

# Leaves the guests' kernel in the user's cache. A user with a real device needs no guests.
require_guests() {
  if [[ -n ${TEST_RDMA_ADDRESS:-} ]]; then
    require_packages iproute2:rdma
    return
  fi
  require_packages "${GUEST_PACKAGES[@]}"
  [[ ${RDMA_VM_DEVICE:-} != siw ]] || require_packages make:make libelf1
  scripts/rdma-vm --prepare
}

require_rust() {
  command -v cargo >/dev/null || die "Rust is missing. Get it from https://rustup.rs"
  require_packages gcc:gcc libc6-dev
}

require_python_tools() {
  cmp -s scripts/lib/requirements.txt "$VENV/requirements.txt" && return
  require_packages python3-venv
  /usr/bin/python3 -m venv "$VENV"
  "$VENV/bin/pip" install --quiet --disable-pip-version-check -r scripts/lib/requirements.txt
  cp scripts/lib/requirements.txt "$VENV/"
}

# The programs of docs/software.md. Releases that Debian lacks come from conda-forge and PyPI.
require_software() {
  local folder=$PWD/target/software entry
  require_packages curl:curl default-jdk-headless:javac mariadb-server-core nginx:nginx php-cli:php postgresql \
    python3-venv redis-server:redis-server sysbench:sysbench util-linux:setpriv
  if ! cmp -s scripts/lib/software.txt "$folder/python/software.txt"; then
    /usr/bin/python3 -m venv "$folder/python"
    "$folder/python/bin/pip" install --quiet --disable-pip-version-check -r scripts/lib/software.txt
    cp scripts/lib/software.txt "$folder/python/"
  fi
  for entry in node20:nodejs=20 node22:nodejs=22 node26:nodejs=26 postgresql18:postgresql=18; do
    if [[ -d $folder/${entry%:*}/bin ]]; then
      continue
    elif command -v micromamba >/dev/null; then
      micromamba create --quiet --yes --prefix "$folder/${entry%:*}" --channel conda-forge "${entry#*:}" >&2
    else
      echo "${0##*/}: going on without ${entry#*:} of conda-forge, which needs micromamba" >&2
    fi
  done
}

build_library() {
  require_rust
  cargo build --release --locked --target-dir target
}

# shellcheck shell=bash
# Builds for the oldest glibc, and for the other architecture. Sourced after setup.sh and release.sh.

readonly TOOLS=$PWD/target/tools

# require_conda NAME ARGUMENT...: installs conda-forge's packages in $TOOLS/NAME.
require_conda() {
  [[ ! -e $TOOLS/$1/.complete ]] || return 0
  command -v micromamba >/dev/null || die "micromamba is missing. It fetches ${*: -1} from conda-forge"
  rm -rf "${TOOLS:?}/$1"
  micromamba create --quiet --yes --prefix "$TOOLS/$1" --channel conda-forge "${@:2}" >&2
  touch "$TOOLS/$1/.complete"
}

# require_sysroot ARCHITECTURE: sets SYSROOT, and the compiler's SYSROOT_FLAGS for linking against it.
require_sysroot() {
  local platform=${1/x86_64/64}
  require_packages "gcc-${1/_/-}-linux-gnu:$1-linux-gnu-gcc"
  require_conda "sysroot-$1" --no-deps "sysroot_linux-$platform=$OLDEST_GLIBC"
  SYSROOT=$TOOLS/sysroot-$1/$1-conda-linux-gnu/sysroot
  # The compiler's own libgcc_s refers to a newer glibc. The one that is loaded will be the system's.
  SYSROOT_FLAGS=("--sysroot=$SYSROOT" "-B$SYSROOT/usr/lib64" "-L$SYSROOT/usr/lib64" "-Wl,--allow-shlib-undefined")
}

# cross_cargo ARCHITECTURE COMMAND ARGUMENT...: runs cargo, with its results in target/cross.
cross_cargo() (
  local triple=$1-unknown-linux-gnu flags version options=()
  require_rust
  require_sysroot "$1"
  if [[ ! -d $(rustc --print target-libdir --target "$triple") ]]; then
    echo "${0##*/}: compiling Rust's standard library too; \`rustup target add $triple\` would spare that" >&2
    version=$(rustc --version | cut -d ' ' -f 2)
    require_conda "rust-$version" --no-deps {rust-src,"rust-std-$(uname -m)-unknown-linux-gnu",rust}"=$version"
    export PATH=$TOOLS/rust-$version/bin:$PATH RUSTC_BOOTSTRAP=1
    options=(-Zbuild-std)
  fi
  flags=$(printf '\x1f%s' "${SYSROOT_FLAGS[@]/#/-Clink-arg=}")
  CARGO_ENCODED_RUSTFLAGS=-Clinker=$1-linux-gnu-gcc$flags CARGO_PROFILE_RELEASE_DEBUG=0 \
    cargo "$2" "${options[@]}" --locked --target "$triple" --target-dir target/cross "${@:3}"
)

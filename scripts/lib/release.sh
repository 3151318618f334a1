# shellcheck shell=bash
# shellcheck disable=SC2034  # Read by the scripts that source this file.
# What a release is called and made of. Sourced, with the project's root as the current folder.

VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME=$(sed -n 's/^pub const SONAME.*"\(.*\)";/\1/p' crates/cli/src/installation/platforms.rs)
readonly VERSION SONAME OLDEST_GLIBC=2.17
# NATIVE_TOOL is one that runs on this machine.
ARCHITECTURE=$(uname -m) LIBRARY=target/release/librsrs.so TOOL=target/release/rsrs NATIVE_TOOL=target/release/rsrs

# use_dist_build ARCHITECTURE: makes those names stand for what scripts/dist has built.
use_dist_build() {
  local folder=target/cross/$1-unknown-linux-gnu/release
  ARCHITECTURE=$1 LIBRARY=$folder/librsrs.so TOOL=$folder/rsrs NATIVE_TOOL=${folder/$1/$(uname -m)}/rsrs
}

# needed_glibc FILE...: never less than the oldest, since the library finds some functions by name.
needed_glibc() {
  { readelf --version-info "$@" | grep -oP 'Name: GLIBC_\K[0-9.]+(?= +Flags)'; echo $OLDEST_GLIBC; } |
    sort -V | tail -n 1
}

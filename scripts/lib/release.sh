# shellcheck shell=bash
# shellcheck disable=SC2034  # Read by the scripts that source this file.
# What a release is called and made of. Sourced, with the project's root as the current folder.

VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME=$(sed -n 's/^const SONAME.*"\(.*\)";/\1/p' build.rs)
readonly VERSION SONAME LIBRARY=target/release/librsrs.so TOOL=target/release/rsrs

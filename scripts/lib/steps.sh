# shellcheck shell=bash
# Runs every step even after one has failed, so that one run shows all that is wrong.

failed_steps=()

# step NAME COMMAND...
step() {
  local name=$1 start=$SECONDS result=passed
  shift
  echo "==> $name"
  "$@" || { result=FAILED; failed_steps+=("$name"); }
  echo "==> $name: $result in $((SECONDS - start)) s"
}

finish_steps() {
  ((${#failed_steps[@]})) || exit 0
  printf 'Failed: %s\n' "${failed_steps[@]}" >&2
  exit 1
}

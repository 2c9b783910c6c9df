# Times the stages of the checks. Sourced by ./run and .ci/run.

# stage NAME COMMAND...: runs the command and prints its time, which also goes to $WEFT_STAGE_TIMES.
stage() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name" >&2
  "$@"
  echo "== $name took $((SECONDS - start)) s" >&2
  printf '%6d s  %s\n' $((SECONDS - start)) "$name" >>"${WEFT_STAGE_TIMES:-/dev/null}"
}

#!/usr/bin/env bash
# fuzzer_test.sh FUZZER [FLAG...]: runs it briefly from its examples, with a fixed seed.
set -euo pipefail
source tools/dev/cases.sh
command=("$1" -seed=1 -runs=50000 -max_len=4096 -timeout=60 -close_fd_mask=3
  "-artifact_prefix=$TEST_UNDECLARED_OUTPUTS_DIR/" "${@:2}")

test_no_input_breaks_a_decoder() {
  export FUZZ_CORPUS=$TEST_TMPDIR/corpus
  mkdir "$FUZZ_CORPUS"
  "${command[@]}" "$FUZZ_CORPUS"
}

run_cases

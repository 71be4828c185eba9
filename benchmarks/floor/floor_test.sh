#!/usr/bin/env bash
# A floor that skipped work would flatter nobody, so rccl-perf checks its results.
# shellcheck source=tools/dev/cases.sh
source tools/dev/cases.sh

# expect_right FLOOR RANKS COLLECTIVES ROWS
expect_right() {
  local out=$TEST_TMPDIR/out
  RCCL_DEVICE=cpu timeout 50 tools/perf/rccl-perf --library "benchmarks/floor/lib$1_floor.so" \
    --ranks "$2" --collective "$3" -b 28 -e 2M -f 37 -n 2 --turns 1 >"$out" || die "$(<"$out")"
  grep -q "Out of bounds values : 0 OK" "$out"
  expect_equal "$4" "$(grep -vc '^#' "$out")"
}

test_results_are_right() {
  expect_right cpu 2 all_reduce,broadcast 8
  expect_right cpu 3 all_reduce,broadcast 8
  expect_right tcp 2 all_reduce,all_gather,reduce_scatter,alltoall,broadcast,sendrecv 24
}

# gpu_floor_test checks its sums, but does not load this file.
test_the_gpus_floor_loads_and_refuses_cpu_ranks() {
  local out=$TEST_TMPDIR/out
  if RCCL_DEVICE=cpu timeout 50 tools/perf/rccl-perf --library benchmarks/floor/libgpu_floor.so \
    -R 2 2>"$out"; then
    die "It succeeded."
  fi
  grep -q "this floor needs a GPU" "$out" || die "$(<"$out")"
}

run_cases

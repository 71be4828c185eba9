#!/usr/bin/env bash
# Usage: guest_test.sh GUEST_FOLDER. Runs the suites that need verbs on Soft-RoCE.
source tools/dev/cases.sh
folder=$1

# Bazel's files for a test's results cannot be written in the guest.
in_guest() {
  local missing
  missing=$(tools/dev/guest.sh "$folder" check 2>&1) || skip "${missing#guest: }"
  env -i PATH="$PATH" tools/dev/guest.sh "$folder" run "$@"
}

test_verbs_conform_by_themselves_and_through_the_plugin() {
  in_guest bash -ec 'transport/verbs/hardware_test
    transport/plugin/plugin_test --gtest_filter="*/v12:Loader.TakesTheNewestVersion"'
}

# The job of 36 ranks would double the time, on two emulated cores.
test_collectives_run_over_fused_nics() {
  in_guest tests/end_to_end --fabric=rxe --thinning=16 --max_bytes=262144 --patience=5m \
    --gtest_filter=-Schedules.ReachManyHosts/*
}

run_cases

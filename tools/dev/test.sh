#!/usr/bin/env bash
# ./dev test [TARGET...] [BAZEL_FLAG...]: builds everything, runs every test, runs those tagged
# `asan` or `tsan` again under that sanitizer, and reports.
set -uo pipefail
source tools/dev/arguments.sh
source tools/dev/report.sh

events=$(mktemp) || exit
trap 'rm -f "$events"' EXIT

# run_tests SANITIZER FLAG...
run_tests() {
  local status=0
  : >"$events"
  ./dev bazel test --keep_going --test_summary=terse --show_result=0 \
    --build_event_json_file="$events" "${@:2}" "${selection[@]}" || status=$?
  case $status in
    8 | 130) exit 130 ;; # Interrupted.
    4) status=0 ;;       # Built, and there was no test among the targets.
  esac
  record_run "$events" "$status" "$1"
}

select_targets "$@"
# Where there can be none, it says why, and the tests that need it skip.
GUEST_KERNEL=$(tools/dev/guest.sh "$DEV_PREFIX/guest" prepare)
export GUEST_KERNEL
run_tests ""

# Sanitizers do not reach the GPU images, so only those that this machine might load are compiled
# again. The PTX for sm_80 runs on every later NVIDIA chip.
fewer_images=(--//toolchain:nvidia_archs=sm_80)
[[ -e /dev/kfd ]] || fewer_images+=(--//toolchain:amd_archs=gfx942)
for sanitizer in asan tsan; do
  tagged=("--build_tests_only" "--test_tag_filters=$sanitizer")
  run_tests "$sanitizer" "--config=$sanitizer" "${tagged[@]}" "${fewer_images[@]}"
done

print_report

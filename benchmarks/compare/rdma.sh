#!/usr/bin/env bash
# Compares the verbs transport with perftest, between two RDMA devices of this host. Each figure is
# the median of runs in which the two take turns.
#
# Usage: rdma.sh VERBS_BENCHMARK DEVICE DEVICE GID_INDEX
#
# RUNS  for each figure (default 5)
set -euo pipefail
# shellcheck source=benchmarks/compare/common.sh
source "$(dirname "$0")/common.sh"

(($# == 4)) || usage
benchmark=$1 from=$2 to=$3 gid=$4

# theirs PROGRAM BYTES COUNT COLUMN
theirs() {
  local flags=(--size "$2" --iters "$3" --gid-index "$gid" --CPU-freq) server
  timeout 120 "$1" --ib-dev "$to" "${flags[@]}" >/dev/null 2>&1 &
  server=$!
  for _ in {1..50}; do
    [[ -z $(ss -Hltn 'sport = 18515') ]] || break
    sleep 0.2
  done
  timeout 120 "$1" --ib-dev "$from" "${flags[@]}" 127.0.0.1 2>/dev/null |
    awk -v bytes="$2" -v column="$4" '$1 == bytes { print $column }'
  wait $server
}

# ours NAME BYTES COUNT: microseconds for each
ours() {
  NCCL_IB_HCA="=$from,$to" NCCL_IB_GID_INDEX=$gid "$benchmark" --benchmark_filter="^$1/$2/" \
    --benchmark_min_time="$3x" --benchmark_format=csv 2>/dev/null |
    awk -F, 'NR == 2 { print $3 / ($5 == "ns" ? 1000 : 1) }'
}

median() { sort -g | awk '{ values[NR] = $1 } END { print values[int((NR + 1) / 2)] }'; }

printf '%-14s%10s%12s%12s%8s\n' "" bytes perftest ours ratio
for cell in bw:4096:4000 bw:65536:600 bw:1048576:60 lat:8:2000 lat:4096:2000; do
  IFS=: read -r kind bytes count <<<"$cell"
  peer=() own=()
  for ((run = 0; run < ${RUNS:-5}; ++run)); do
    if [[ $kind == bw ]]; then
      peer+=("$(theirs ib_write_bw "$bytes" "$count" 4)")
      own+=("$(ours Stream "$bytes" "$count" | awk -v bytes="$bytes" '{ print bytes / $1 / 1.048576 }')")
    else
      peer+=("$(theirs ib_write_lat "$bytes" "$count" 6)")
      own+=("$(ours RoundTrip "$bytes" "$count" | awk '{ print $1 / 2 }')")
    fi
  done
  awk -v kind="$kind" -v bytes="$bytes" -v peer="$(printf '%s\n' "${peer[@]}" | median)" \
    -v own="$(printf '%s\n' "${own[@]}" | median)" 'BEGIN {
      printf "%-14s%10d%12.1f%12.1f%8.2f\n", kind == "bw" ? "MiB/s" : "us, one way", bytes, peer, own,
        kind == "bw" ? own / peer : peer / own }'
done

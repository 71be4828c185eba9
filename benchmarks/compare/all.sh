#!/usr/bin/env bash
# Runs each comparison of docs/performance.md into a folder of its own, for report.py.
#
# Usage: all.sh RCCL_PERF LIBRARY CPU_FLOOR OUTPUT_FOLDER [CASE]...
#
# A case is a pattern, such as 'cpu*'. By default all run, those of the GPU only if NCCL is set.
#
# OPEN_MPI   the prefix of an Open MPI 5 that has UCC
# MPICH      the prefix of MPICH
# NCCL       NCCL's library
# GPU_FLOOR  the bare kernels' library (default: libgpu_floor.so beside CPU_FLOOR)
# TCP_FLOOR  that of the bare sockets (default: libtcp_floor.so, likewise)
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=benchmarks/compare/common.sh
source "$here/common.sh"

(($# >= 4)) || usage
perf=$1 library=$2 floor=$3 output=$4
patterns=("${@:5}")
((${#patterns[@]})) || patterns=("cpu*" ${NCCL:+"gpu*"})

gpu_floor=${GPU_FLOOR:-$(dirname "$floor")/libgpu_floor.so}
tcp_floor=${TCP_FLOOR:-$(dirname "$floor")/libtcp_floor.so}
short_broadcasts=(--collective broadcast --placement in -e 2K)
neighbours=(--against "$library,shift=1" --against "$library,fewer=1")

# cpu PREFIX FLAG... and gpu FLAG...
cpu() { "$here/cpu.sh" "$perf" "$library" "$1/bin/mpirun" "$output/$case" "${@:2}"; }
gpu() { "$here/gpu.sh" "$perf" "$library" "$NCCL" "$output/$case" "$@"; }
# Likewise, with the peers among the flags.
cpu_against() {
  RCCL_DEVICE=cpu run "$output/$case/cpu" "$perf" --ranks 2 --library "$library" \
    -b 32 -e 64M -f 2 --placement out "$@"
}
gpu_against() { "$here/gpu.sh" "$perf" "$library" none "$output/$case" --mode graph "$@"; }

run_case() {
  case $case in
    cpu) cpu "$OPEN_MPI" ;;
    cpu-mpich) cpu "$MPICH" ;;
    cpu-ucc) OMPI_MCA_coll_ucc_enable=1 OMPI_MCA_coll_ucc_priority=100 cpu "$OPEN_MPI" ;;
    cpu-windows) cpu "$OPEN_MPI" -R 2 -b 64K ;;
    cpu-tcp) TCP=1 cpu "$OPEN_MPI" ;;
    cpu-crowded) RANKS=8 CORES=0,1 LIMIT_SECONDS=900 cpu "$OPEN_MPI" ;;
    cpu-floor) cpu_against --against "$floor" ;;
    cpu-bare-tcp) library=$tcp_floor TCP=1 cpu "$OPEN_MPI" ;;
    cpu-bare-mpich) library=$floor cpu "$MPICH" "${short_broadcasts[@]}" ;;
    cpu-bare-crowded) library=$floor RANKS=8 CORES=0,1 cpu "$OPEN_MPI" "${short_broadcasts[@]}" ;;
    cpu-unaligned) cpu_against "${neighbours[@]}" --collective "$SIX_COLLECTIVES" ;;
    gpu) gpu ;;
    gpu-8-blocks) BLOCKS=8 gpu ;;
    gpu-windows) gpu -R 2 ;;
    gpu-groups) gpu --collective all_reduce -m 64 -e 16K ;;
    gpu-uneven) gpu --collective alltoallv ;;
    gpu-floor) gpu_against --against "$gpu_floor" --collective all_reduce -d float ;;
    gpu-windows-floor) gpu_against --against "$gpu_floor" --collective all_reduce -d float -R 2 ;;
    gpu-unaligned) gpu_against "${neighbours[@]}" ;;
  esac
}

chosen=() failed=()
for pattern in "${patterns[@]}"; do
  before=${#chosen[@]}
  for case in cpu cpu-{mpich,ucc,windows,tcp,crowded,floor,unaligned} cpu-bare-{tcp,mpich,crowded} \
    gpu gpu-{8-blocks,windows,groups,uneven,floor,windows-floor,unaligned}; do
    # shellcheck disable=SC2053  # It is a pattern.
    [[ $case != $pattern ]] || chosen+=("$case")
  done
  ((${#chosen[@]} > before)) || fail "no case matches '$pattern': see docs/performance.md"
done
for case in "${chosen[@]}"; do
  case $case in
    *-floor | *-unaligned) continue ;;
    gpu*) peer=NCCL ;;
    *-mpich) peer=MPICH ;;
    *) peer=OPEN_MPI ;;
  esac
  [[ -n ${!peer:-} ]] || fail "case $case needs its peer: set $peer"
done
# The cases' names say how they ran.
unset RANKS BLOCKS CORES TCP
for case in "${chosen[@]}"; do
  # Neither an earlier run's figures nor a part of this one's may stand in for the whole.
  mkdir -p "$output/$case"
  touch "$output/$case/unfinished"
  rm -f "$output/$case"/{cpu,gpu}*.json
  if run_case; then rm "$output/$case/unfinished"; else failed+=("$case"); fi
done
((${#failed[@]} == 0)) || { echo "FAILED: ${failed[*]}" >&2 && exit 1; }

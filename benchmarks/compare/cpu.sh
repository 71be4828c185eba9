#!/usr/bin/env bash
# Compares a library with Open MPI, on CPU ranks of this host.
#
# Usage: cpu.sh RCCL_PERF LIBRARY MPIRUN OUTPUT_FOLDER [FLAG]...
#
# The peer is the Open MPI that MPIRUN belongs to; OMPI_MCA_* variables tune it. Flags go to
# rccl-perf, where they override the sweep's. -R 2 -b 64K compares the library's windows.
#
# RANKS          the rank count (default 2)
# TCP            1 makes both use TCP over loopback, in place of shared memory
# LIMIT_SECONDS  for each of the two runs (default 300)
set -euo pipefail
# shellcheck source=benchmarks/compare/common.sh
source "$(dirname "$0")/common.sh"

(($# >= 4)) || usage
perf=$1 library=$2 mpirun=$3 output=$4
shift 4
ranks=${RANKS:-2}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "RANKS is one number"
mkdir -p "$output"
rm -f "$output/cpu-summary.txt"

export RCCL_DEVICE=cpu
if [[ ${TCP:-0} == 1 ]]; then
  export NCCL_SHM_DISABLE=1 NCCL_SOCKET_IFNAME=lo
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo
fi
sweep=("$mpirun" -n "$ranks" --oversubscribe --allow-run-as-root
  "$perf" --library "$library" --against mpi -b 32 -e 64M -f 2)

# MPI_Bcast has one buffer, so it is compared in place.
run "$output/cpu" "${sweep[@]}" --collective all_reduce,all_gather,reduce_scatter,alltoall \
  --placement out "$@"
run "$output/cpu-broadcast" "${sweep[@]}" --collective broadcast --placement in "$@"

{
  echo "All five collectives, $ranks ranks${NCCL_SHM_DISABLE:+, NCCL_SHM_DISABLE=$NCCL_SHM_DISABLE}"
  summarize "$output/cpu.json" "$output/cpu-broadcast.json"
} | tee "$output/cpu-summary.txt"

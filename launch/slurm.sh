#!/usr/bin/env bash
# Runs a study on a Slurm cluster, one task a node. See docs/pods.md.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/slurm.sh [--dry-run] [sbatch options] -- [permsnr flags]

Submits a job from the environment that has permsnr installed, for example:
  launch/slurm.sh --nodes=2 --gpus-per-node=4 --time=4:00:00 -- --config paper --workdir /shared/run

A preempted job is queued again and continues. HF_TOKEN reaches it through the environment.
TEXT
}

fail() {
  echo "error: $1" >&2
  exit 2
}

dry_run='' inside_job='' options=()
while [[ ${1:-} != -- ]]; do
  case ${1:-} in
    '') fail "put -- between sbatch options and permsnr flags; --help shows an example" ;;
    -h | --help) usage && exit 0 ;;
    --dry-run) dry_run=1 ;;
    --inside-job) inside_job=1 ;;
    *) options+=("$1") ;;
  esac
  shift
done
shift

tasks=(srun --ntasks-per-node=1 permsnr "$@" --config.hosts.cluster=slurm)
submit=(sbatch --job-name=permsnr --ntasks-per-node=1 --requeue --open-mode=append --export=ALL
  ${options[@]+"${options[@]}"} "${BASH_SOURCE[0]}" --inside-job -- "$@")

if [[ -n $dry_run ]]; then
  printf '%q ' "${submit[@]}"
  echo
  printf '%q ' "${tasks[@]}"
  echo
elif [[ -n $inside_job ]]; then
  exec "${tasks[@]}"
else
  command -v permsnr >/dev/null || fail "permsnr is not on PATH; activate its environment"
  command -v sbatch >/dev/null || fail "sbatch is not on PATH; run this on a login node"
  exec "${submit[@]}"
fi

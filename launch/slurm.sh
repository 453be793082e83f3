#!/usr/bin/env bash
# Runs a study on a Slurm cluster, one task a node. See docs/clusters.md.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/slurm.sh [--dry-run] [sbatch options] -- [permsnr flags]

Submits a job from the environment that has permsnr installed, for example:
  launch/slurm.sh --nodes=2 --partition=gpu --time=4:00:00 -- --config paper --workdir /shared/run

The job gets whole nodes. If the options ask for GPUs, it gets 4 processors and 32 GB for each.
Options for processors or memory replace those amounts.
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

given=" ${options[*]-} "
counts_gpus=' (--gpus|--gres[= ]|-G)'
processors=--exclusive memory=--mem=0 defaults=()
[[ ! $given =~ $counts_gpus ]] || processors=--cpus-per-gpu=4 memory=--mem-per-gpu=32G
[[ ! $given =~ \ --exclusive ]] || memory=--mem=0
[[ $given =~ \ (--exclusive|--oversubscribe|--cpus-per|-[cs]) ]] || defaults+=("$processors")
[[ $given =~ \ --mem(=|\ |-per) ]] || defaults+=("$memory")

mode=run previous=''
for flag; do
  [[ $flag != --mode=* && $previous != --mode ]] || mode=${flag#--mode=}
  previous=$flag
done

# Host 0 writes the report after the others have ended, so their end must not stop it.
tasks=(srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=0)
# A step is not handed the GPUs that came only with --exclusive.
if [[ -n ${SLURM_GPUS_ON_NODE:-} && ! $given =~ $counts_gpus ]]; then
  tasks+=("--gpus-per-node=$SLURM_GPUS_ON_NODE")
fi
case $mode in
  run | intervene) tasks+=(permsnr "$@" --config.hosts.cluster=slurm) ;;
  *) tasks+=(--nodes=1 --ntasks=1 permsnr "$@") ;; # the other modes run on one host
esac
submit=(sbatch --job-name=permsnr --ntasks-per-node=1 --requeue --open-mode=append --export=ALL
  ${defaults[@]+"${defaults[@]}"} ${options[@]+"${options[@]}"}
  "${BASH_SOURCE[0]}" --inside-job ${options[@]+"${options[@]}"} -- "$@")

if [[ -n $dry_run ]]; then
  printf '%q ' "${submit[@]}"
  echo
  printf '%q ' "${tasks[@]}"
  echo
elif [[ -n $inside_job ]]; then
  for _ in 1 2 3; do # up to 2 is the study's own verdict; more is a lost task
    status=0
    "${tasks[@]}" || status=$?
    ((status > 2)) || break
  done
  exit "$status"
else
  command -v permsnr >/dev/null || fail "permsnr is not on PATH; activate its environment"
  command -v sbatch >/dev/null || fail "sbatch is not on PATH; run this on a login node"
  exec "${submit[@]}"
fi

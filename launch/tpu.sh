#!/usr/bin/env bash
# Runs a study on a Cloud TPU slice (v4 to v6e). See docs/pods.md.
set +x -euo pipefail # never traced: a trace would show the Hugging Face token

usage() {
  cat <<'TEXT'
usage: launch/tpu.sh ACTION --name NAME --zone ZONE [options] [-- permsnr flags]

actions:
  all       create, install, run, start again after each preemption, delete
  create    ask for the slice and wait for it
  install   copy this checkout and the Hugging Face token to every worker, and install
  run       run on every worker
  delete    delete the slice

options:
  --type TYPE      such as v5litepod-16 (all, create)
  --workdir GS     a gs:// path (all, run)
  --project ID     the Google Cloud project
  --image NAME     the runtime version, if not the usual one for the type
  --spot           preemptible capacity
  --restarts N     how often `all` starts again (20)
  --dry-run        print the commands, and run none
TEXT
}

fail() {
  echo "error: $1" >&2
  exit 2
}

action=${1:-}
case $action in
  all | create | install | run | delete) shift ;;
  -h | --help) usage && exit 0 ;;
  *) fail "the action is '$action'; use all, create, install, run or delete" ;;
esac

name='' zone='' type='' workdir='' project='' image='' spot='' restarts=20 dry_run=''
while (($#)); do
  case $1 in
    --name | --zone | --type | --workdir | --project | --image | --restarts)
      (($# > 1)) || fail "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    --name=* | --zone=* | --type=* | --workdir=* | --project=* | --image=* | --restarts=*)
      option=${1%%=*}
      printf -v "${option#--}" %s "${1#*=}"
      ;;
    --spot) spot=1 ;;
    --dry-run) dry_run=1 ;;
    --) shift && break ;;
    *) fail "unknown option $1; flags for permsnr go after --" ;;
  esac
  shift
done
flags=("$@")

[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "give --name in lower-case letters, digits and hyphens"
[[ -n $zone ]] || fail "give --zone, such as us-west4-a"
[[ $restarts =~ ^[0-9]+$ ]] || fail "--restarts must be a whole number"
if [[ $action == all || $action == run ]]; then
  [[ $workdir == gs://* ]] || fail "give --workdir gs://BUCKET/PATH: a worker's own disk is lost"
fi
if [[ ($action == all || $action == create) && (-z $image || -z $type) ]]; then
  case $type in
    v4-*) image=tpu-ubuntu2204-base ;;
    v5litepod-*) image=v2-alpha-tpuv5-lite ;;
    v5p-*) image=v2-alpha-tpuv5 ;;
    v6e-*) image=v2-alpha-tpuv6e ;;
    *) fail "give --type such as v5litepod-16; other generations need --image too" ;;
  esac
fi
[[ -n $dry_run ]] || command -v gcloud >/dev/null || fail "gcloud is not on PATH; install it"

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
poll_seconds=${PERMSNR_POLL_SECONDS:-30}
scratch=$(mktemp -d)
owns_slice=''

tpus() {
  local command=(gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"})
  if [[ -n $dry_run ]]; then
    printf '%q ' "${command[@]}"
    echo
  else
    "${command[@]}"
  fi
}

on_workers() { tpus tpu-vm ssh "$name" --worker=all "--command=$1"; }

slice_state() {
  [[ -z $dry_run ]] || { echo ACTIVE && return; }
  tpus queued-resources describe "$name" '--format=value(state.state)' || echo UNKNOWN
}

create() {
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$type" \
    "--runtime-version=$image" ${spot:+--spot} || return
  [[ $action != all ]] || owns_slice=1
  local state unknown=0
  while state=$(slice_state) && [[ $state != ACTIVE ]]; do
    [[ $state == UNKNOWN ]] && unknown=$((unknown + 1)) || unknown=0
    if [[ $state == FAILED || $state == SUSPEND* ]] || ((unknown > 5)); then
      echo "error: the slice is $state; check quota and capacity in $zone" >&2
      return 1
    fi
    echo "waiting for the slice: $state" >&2
    sleep "$poll_seconds"
  done
}

install() {
  local token=${HF_TOKEN_PATH:-${HF_HOME:-$HOME/.cache/huggingface}/token}
  local files=("$scratch/permsnr.tar.gz")
  tar -czf "${files[0]}" -C "$checkout" --exclude=__pycache__ \
    pyproject.toml README.md permsnr_jax configs || return
  # The token travels as a file, and printf is a builtin, so no command line ever holds it.
  if [[ -n ${HF_TOKEN:-} || -f $token ]]; then
    files+=("$scratch/permsnr-token")
    (umask 077 && printf %s "${HF_TOKEN:-$(<"$token")}" >"${files[1]}")
  fi
  tpus tpu-vm scp "${files[@]}" "$name:" --worker=all || return
  # The images have Python 3.10, which is too old; uv brings a newer one.
  on_workers 'set -e
    if [ -f permsnr-token ]; then
      mkdir -p .cache/huggingface
      chmod 600 permsnr-token
      mv permsnr-token .cache/huggingface/token
    fi
    mkdir -p permsnr && tar -xzf permsnr.tar.gz -C permsnr && cd permsnr
    python3 -m pip install --quiet --user uv
    python3 -m uv venv --quiet --allow-existing --python 3.12 .venv
    python3 -m uv pip install --quiet --python .venv --editable ".[tpu,gcs]"'
}

run() {
  local command
  printf -v command '%q ' .venv/bin/permsnr ${flags[@]+"${flags[@]}"} "--workdir=$workdir" \
    --config.hosts.cluster=tpu
  # A dropped connection can leave the previous attempt holding the chips.
  on_workers "cd permsnr || exit
    if [ -f pid ] && grep -qs permsnr /proc/\$(cat pid)/cmdline; then kill \$(cat pid); sleep 5; fi
    echo \$\$ >pid
    exec $command"
}

delete() { tpus queued-resources delete "$name" --force --quiet; }

all() {
  local attempt status needs_slice=1
  for ((attempt = 0; ; attempt++)); do
    status=0
    if [[ -n $needs_slice ]]; then
      create
      install || status=$?
    fi
    ((status)) || { needs_slice='' && run; } || status=$?
    ((status)) || return 0
    ((attempt < restarts)) || return "$status"
    sleep "$poll_seconds" # the state lags behind a preemption
    case $(slice_state) in
      ACTIVE | UNKNOWN)
        # 1 and 2 are the study's own verdicts, which another try would only repeat.
        [[ $status -gt 2 && -z $needs_slice ]] || return "$status"
        echo "the run ended with status $status; starting it again" >&2
        ;;
      *)
        echo "the slice was preempted; asking for another" >&2
        delete
        owns_slice='' needs_slice=1
        ;;
    esac
  done
}

finish() {
  rm -rf "$scratch"
  [[ -z $owns_slice ]] || delete || echo "error: $name still exists and costs money; delete it" >&2
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

case $action in
  all) all ;;
  create) create ;;
  install) install ;;
  run) run ;;
  delete) delete ;;
esac

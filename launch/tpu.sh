#!/usr/bin/env bash
# Runs a study on a Cloud TPU slice (v4 to v6e). See docs/clusters.md.
set +x -euo pipefail # never traced: a trace would show the Hugging Face token

usage() {
  cat <<'TEXT'
usage: launch/tpu.sh ACTION --name NAME --zone ZONE [options] [-- permsnr flags]

actions:
  all       check, create, install, run, start again after each loss, delete
  check     check the flags, the models, the bucket and ssh-agent; rents nothing
  create    ask for the slice and wait for it
  install   copy this checkout and the Hugging Face token to every worker, and install
  run       run on every worker
  delete    delete the slice

options:
  --type TYPE      such as v5litepod-16 (all, create)
  --workdir GS     a gs:// path (all, check, run)
  --project ID     the Google Cloud project
  --image NAME     the runtime version, if not the usual one for the type
  --spot           preemptible capacity
  --restarts N     how often `all` starts again (20)
  --dry-run        print the commands, and run none

Any other option goes to gcloud, such as --reserved, --network=NAME or --service-account=ADDRESS.
TEXT
}

fail() {
  echo "error: $1" >&2
  exit 2
}

action=${1:-}
case $action in
  all | check | create | install | run | delete) shift ;;
  -h | --help) usage && exit 0 ;;
  *) fail "the action is '$action'; use all, check, create, install, run or delete" ;;
esac

name='' zone='' type='' workdir='' project='' image='' spot='' restarts=20 dry_run=''
for_all=() for_ssh=() for_create=() key=$HOME/.ssh/google_compute_engine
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
    --config | --config[.=]* | --mode* | [!-]*) fail "unknown option $1; flags for permsnr go after --" ;;
    *)
      option=$1
      [[ $option == *=* || ${2:--} == -* ]] || { option+="=$2" && shift; }
      case ${option%%=*} in
        --account | --billing-project | --configuration | --impersonate-service-account)
          for_all+=("$option")
          ;;
        --ssh-key-file) key=${option#*=} && for_ssh+=("$option") ;;
        --internal-ip | --ssh-key-expir* | --strict-host-key-checking) for_ssh+=("$option") ;;
        *) for_create+=("$option") ;;
      esac
      ;;
  esac
  shift
done
flags=("$@")

[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "give --name in lower-case letters, digits and hyphens"
[[ -n $zone ]] || fail "give --zone, such as us-west4-a"
[[ $restarts =~ ^[0-9]+$ ]] || fail "--restarts must be a whole number"
if [[ $action == all || $action == check || $action == run ]]; then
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
poll_seconds=${PERMSNR_POLL_SECONDS:-30} glance_seconds=${PERMSNR_POLL_SECONDS:-5}
scratch=$(mktemp -d)
owns_slice='' session=''
[[ -z $project ]] || for_all+=("--project=$project")
keepalive=(-oServerAliveInterval=15 -oServerAliveCountMax=8) # or a lost machine hangs ssh for hours
ended='permsnr ended with status'
unfinished=75

cloud() {
  local command=(gcloud "$@" ${for_all[@]+"${for_all[@]}"})
  if [[ -n $dry_run ]]; then
    printf '%q ' "${command[@]}"
    echo
  else
    "${command[@]}"
  fi
}

tpus() { cloud compute tpus "$@" "--zone=$zone"; }

on_workers() {
  tpus tpu-vm ssh "$name" --worker=all "--command=$1" "${keepalive[@]/#/--ssh-flag=}" \
    ${for_ssh[@]+"${for_ssh[@]}"}
}

# A signal reaches the script at once only while it is in `wait`.
in_background() {
  "$@" &
  session=$!
}

await() {
  local status=0
  wait "$session" || status=$?
  session=''
  return "$status"
}

patiently() { in_background "$@" && await; }

pause() { patiently sleep "$poll_seconds"; }

end_tree() {
  local child children
  children=$(pgrep -P "$1") || true
  kill -KILL "$1" 2>/dev/null || true
  for child in $children; do end_tree "$child"; done
}

# NONE where there is no such slice, and UNKNOWN where gcloud cannot tell.
slice_state() {
  [[ -z $dry_run ]] || { echo ACTIVE && return 0; }
  tpus queued-resources describe "$name" '--format=value(state.state)' 2>"$scratch/why" ||
    { grep -q NOT_FOUND "$scratch/why" && echo NONE; } || echo UNKNOWN
}

last_line() { grep . "$1" | tail -n 1; }

pack() {
  tar -czf "$scratch/permsnr.tar.gz" -C "$checkout" --exclude=__pycache__ \
    pyproject.toml README.md permsnr_jax configs
}

check_slice() {
  local print
  case $(slice_state) in
    NONE) ;;
    UNKNOWN) fail "gcloud cannot look at $zone ($(last_line "$scratch/why")); check its login" ;;
    *) fail "$name exists already; use another --name, or the actions run and delete" ;;
  esac
  [[ $type != *-[148] ]] || return 0 # gcloud needs the agent only for several workers
  [[ -f $key ]] || fail "there is no key $key; run: ssh-keygen -t rsa -f $key && ssh-add $key"
  print=$(ssh-keygen -lf "$key" | cut -d ' ' -f 2)
  [[ $(ssh-add -l 2>&1) == *"$print"* ]] ||
    fail "ssh-agent lacks gcloud's key; run: eval \"\$(ssh-agent)\" && ssh-add $key"
}

check_study() {
  local word path bucket=${workdir#gs://}
  bucket=gs://${bucket%%/*}
  cloud storage ls "$bucket" >/dev/null 2>"$scratch/why" ||
    fail "cannot list $bucket ($(last_line "$scratch/why")); create it, or check your rights"
  for word in ${flags[@]+"${flags[@]}"}; do
    path=${word#*=}
    [[ $path != /* || ! -e $path ]] ||
      fail "the workers will not have $path; put it in configs/, and name it configs/${path##*/}"
  done
  command -v permsnr >/dev/null ||
    fail "permsnr is not on PATH to check the study, so nothing was rented; activate its environment"
  # With only the files that a worker gets, and as empty a cache.
  mkdir "$scratch/worker" && pack && tar -xzf "$scratch/permsnr.tar.gz" -C "$scratch/worker"
  (cd "$scratch/worker" && HF_HUB_CACHE=$scratch/hub permsnr ${flags[@]+"${flags[@]}"} --dry-run) ||
    fail "the study cannot run as it is, so nothing was rented; mend what is named above"
}

request() {
  patiently tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$type" \
    "--runtime-version=$image" ${spot:+--spot} ${for_create[@]+"${for_create[@]}"}
}

# Returns once the slice is ready, or has been preempted already.
arrive() {
  local state unknown=0
  while state=$(slice_state) && [[ $state != ACTIVE && $state != SUSPEND* ]]; do
    [[ $state == UNKNOWN ]] && unknown=$((unknown + 1)) || unknown=0
    if [[ $state == FAILED || $state == NONE ]] || ((unknown > 20)); then
      echo "error: the slice is $state; check quota and capacity in $zone" >&2
      return 1
    fi
    echo "waiting for the slice: $state" >&2
    pause
  done
}

install() {
  local token=${HF_TOKEN_PATH:-${HF_HOME:-$HOME/.cache/huggingface}/token}
  local files=("$scratch/permsnr.tar.gz")
  # Packed once, so that a later edit of the checkout does not reach half of the study.
  [[ -f ${files[0]} ]] || pack || return
  # The token travels as a file, and printf is a builtin, so no command line ever holds it.
  if [[ -n ${HF_TOKEN:-} || -f $token ]]; then
    files+=("$scratch/permsnr-token")
    (umask 077 && printf %s "${HF_TOKEN:-$(<"$token")}" >"${files[1]}")
  fi
  patiently tpus tpu-vm scp "${files[@]}" "$name:" --worker=all "${keepalive[@]/#/--scp-flag=}" \
    ${for_ssh[@]+"${for_ssh[@]}"} || return
  # The images have Python 3.10, which is too old; uv brings a newer one.
  patiently on_workers 'set -e
    if [ -f permsnr-token ]; then
      mkdir -p .cache/huggingface
      chmod 600 permsnr-token
      mv permsnr-token .cache/huggingface/token
    fi
    mkdir -p permsnr && tar -xzf permsnr.tar.gz -C permsnr && cd permsnr
    python3 -m pip install --quiet --user uv
    python3 -m uv venv --quiet --allow-existing --python 3.12 .venv
    python3 -m uv pip install --quiet --no-cache --python .venv --editable ".[tpu,gcs]"'
}

logged() { on_workers "$1" | tee "$scratch/output"; }

statuses() { sed -n "s/.*$ended \([0-9]*\).*/\1/p" "$scratch/output" | sort -n; }

# Returns the study's own verdict (0, 1 or 2), or more where it did not reach one. gcloud's status
# cannot tell: it is the first worker's that is not 0, and 1 for gcloud's own failures too.
run() {
  local command status=0 worst lingering=0 cluster=--config.hosts.cluster=tpu
  [[ ! " ${flags[*]-} " =~ \ --mode[=\ ](check|bench|plan)\  ]] || cluster='' # these use one host
  printf -v command '%q ' .venv/bin/permsnr ${flags[@]+"${flags[@]}"} "--workdir=$workdir" $cluster
  : >"$scratch/output"
  # An earlier attempt may still hold the chips, and be too stuck to heed SIGTERM.
  in_background logged "cd permsnr || exit
    if [ -f pid ] && grep -qs permsnr /proc/\$(cat pid)/cmdline; then kill -9 \$(cat pid); sleep 5; fi
    $command &
    echo \$! >pid
    wait \$!
    status=\$?
    echo $ended \$status
    exit \$status"
  # gcloud waits for every worker, also for one that is stuck and that the others have given up.
  while [[ -z $dry_run ]] && kill -0 "$session" 2>/dev/null; do
    sleep "$glance_seconds"
    worst=$(statuses | tail -n 1)
    ((${worst:-0} <= 2 || ++lingering < 6)) || end_tree "$session"
  done 2>/dev/null
  await || status=$?
  worst=$(statuses | tail -n 1)
  ((${worst:-0} <= 2)) || return "$worst"
  ((status != 1 || ${worst:-0})) || return "$unfinished"
  return "$status"
}

# Google refuses to delete a slice while it is being made, and bills it all the same.
delete() {
  local state try
  [[ -z $dry_run ]] || { tpus queued-resources delete "$name" --force --quiet && return 0; }
  for ((try = 0; try < 60; try++)); do
    state=$(slice_state)
    case $state in
      NONE) return 0 ;;
      CREATING | PROVISIONING | SUSPENDING | DELETING) echo "waiting to delete the slice: $state" ;;
      *)
        if patiently tpus queued-resources delete "$name" --force --quiet &>"$scratch/why"; then
          return 0 # in a trap, a bare return gives the status from before it
        fi
        echo "the slice was not deleted ($(last_line "$scratch/why")); trying again"
        ;;
    esac >&2 || true
    pause
  done
  return 1
}

all() {
  local attempt status installs=0 next=create
  for ((attempt = 0; ; attempt++)); do
    status=0
    if [[ $next == create ]]; then
      owns_slice=1 # before the request, which may take effect though gcloud fails
      request
      arrive
      next=install installs=0
    fi
    if [[ $next == install ]]; then
      installs=$((installs + 1))
      install && next=run || status=$?
    fi
    [[ $next != run ]] || run || status=$?
    ((status && attempt < restarts)) || return "$status"
    pause # the state lags behind a preemption
    case $(slice_state) in
      ACTIVE | UNKNOWN)
        # 1 and 2 are the study's own verdicts, which another try would only repeat.
        if [[ $next == run ]]; then ((status > 2)); else ((installs < 3)); fi || return "$status"
        echo "the $next did not finish (status $status); starting it again" >&2
        ;;
      *)
        echo "the slice was preempted; asking for another" >&2
        delete
        next=create
        ;;
    esac
  done
}

left_behind() {
  local command
  command=$(dry_run=1 tpus queued-resources delete "$name" --force)
  rm -rf "$scratch"
  echo "error: $name may still exist and cost money; delete it with: ${command% }" >&2
  exit 1
}

finish() {
  local cut_short=$session
  set +e
  trap '' HUP PIPE # the terminal may be gone
  [[ -z $session ]] || { end_tree "$session" && await; } 2>/dev/null
  if [[ -n $owns_slice ]]; then
    trap left_behind INT TERM
    [[ -z $cut_short ]] || sleep "$glance_seconds" # a request may still be on its way
    delete || left_behind
  fi
  rm -rf "$scratch"
}
trap finish EXIT
trap 'exit 130' INT TERM HUP PIPE

if [[ -z $dry_run && ($action == all || $action == check) ]]; then
  check_slice
  check_study
fi
case $action in
  all) all ;;
  create) request && arrive && [[ $(slice_state) == ACTIVE ]] ;;
  install) install ;;
  run) run ;;
  delete) owns_slice=1 ;; # `finish` deletes it
esac

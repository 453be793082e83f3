"""How hosts find each other, and notice a death: through the store of `jax.distributed`."""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from permsnr_jax.config.fields import HostOptions
from permsnr_jax.errors import UNFINISHED, UsageError, one_line
from permsnr_jax.study.hosts import Hosts

log = logging.getLogger(__name__)

_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
_FOREVER_MS = 1 << 40  # a peer may work for days; its death is noticed by the heartbeat instead


class _Mailbox:
    def __init__(self, client: Any, index: int, count: int) -> None:
        self._client = client
        self._index = index
        self._count = count
        self._done = threading.Event()

    def put(self, key: str, text: str) -> None:
        self._client.key_value_set(f"permsnr/{key}", text)

    def take(self, key: str) -> str:
        try:
            text = self._client.blocking_key_value_get(f"permsnr/{key}", _FOREVER_MS)
            self._client.key_value_delete(f"permsnr/{key}")
        except jax.errors.JaxRuntimeError:
            _end("host 0 no longer answers")
        return text

    def has(self, folder: str) -> bool:
        return bool(self._client.key_value_dir_get(f"permsnr/{folder}"))

    def close(self) -> None:
        self._done.set()
        jax.distributed.shutdown()

    def watch(self, patience: int) -> None:
        """Sends a heartbeat, and ends this process once another host's heartbeat stops."""
        heard: dict[str, tuple[str, float]] = {}
        silent = f"has been silent for {patience} s (hosts.silence_seconds)"
        while not self._done.wait(patience / 10):
            # The store is in host 0. If that falls silent, these calls never return.
            with _deadline(patience, f"host 0 {silent}"):
                beat_key = f"permsnr/alive/{self._index}"
                beat = str(time.time())
                self._client.key_value_set(beat_key, beat, allow_overwrite=True)
                beats = dict(self._client.key_value_dir_get("permsnr/alive/"))
            for host in range(self._count):
                key = f"permsnr/alive/{host}"
                now = time.monotonic()
                if key not in heard or heard[key][0] != beats.get(key, ""):
                    heard[key] = (beats.get(key, ""), now)
                elif now - heard[key][1] > patience:
                    if self._index == 0 and self._count > 2:  # JAX aborts whoever outlives host 0
                        time.sleep(patience / 4)
                    _end(f"host {host} {silent}")


def join(options: HostOptions) -> Hosts:
    """Must come before anything that starts a JAX backend."""
    if not options.cluster and options.count == 1:
        return Hosts()
    if options.cluster == "slurm" and "SLURM_STEP_NODELIST" not in os.environ:
        raise UsageError("hosts.cluster is slurm, but srun did not start this process; use srun")
    # Neither a cluster's address nor the store has a public accessor. Orbax reaches in too.
    from jax._src import distributed

    address: str | None = options.coordinator
    count: int | None = options.count
    index: int | None = options.id
    patience = options.join_seconds + 30
    jax.config.update("jax_cpu_collectives_implementation", None)  # nothing spans hosts
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM

    log.info("waiting up to %d s for the other hosts", options.join_seconds)
    # JAX's own limits abort with a stack dump, so ours come first.
    late = f"not all hosts joined within {options.join_seconds} s (hosts.join_seconds)"
    try:
        with _deadline(options.join_seconds, late):
            if options.cluster:
                method = "slurm" if options.cluster == "slurm" else None
                address, count, index, _ = (
                    distributed.clusters.ClusterEnv.auto_detect_unset_distributed_params(
                        os.environ.get("JAX_COORDINATOR_ADDRESS"), None, None, [], method, patience
                    )
                )
            jax.distributed.initialize(
                coordinator_address=address,
                num_processes=count,
                process_id=index,
                coordinator_bind_address=_own_address(address) if address and index == 0 else None,
                cluster_detection_method="deactivate",
                initialization_timeout=patience,
                heartbeat_timeout_seconds=3 * options.silence_seconds,
            )
    except (ValueError, RuntimeError, socket.gaierror) as error:
        raise UsageError(f"cannot join the hosts ({one_line(error)}); check hosts.*") from error
    state = distributed.global_state
    index, count = int(state.process_id), int(state.num_processes)
    mailbox = _Mailbox(state.client, index, count)

    def watch() -> None:
        try:
            mailbox.watch(options.silence_seconds)
        except jax.errors.JaxRuntimeError:
            _end("host 0 no longer answers")

    threading.Thread(target=watch, daemon=True).start()
    return Hosts(index, count, mailbox)


def _own_address(coordinator: str) -> str | None:
    """Where host 0 listens. None leaves it to JAX, whose default is every interface."""
    if os.environ.get(_BIND_VARIABLE):
        return None
    name, _, port = coordinator.rpartition(":")
    name = name.strip("[]")
    found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    for family, kind, _, _, (address, *_) in sorted(found):  # IPv4 first
        # Debian maps a machine's own name to loopback, which is not where the others look for it.
        if ipaddress.ip_address(address).is_loopback and name not in (address, "localhost"):
            continue
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind((address, 0))  # fails unless it is this host's
            return f"[{address}]:{port}" if family == socket.AF_INET6 else f"{address}:{port}"
    log.warning(
        "%s is no address of this host, so the coordinator listens on every interface; "
        "set %s to choose one",
        *(name, _BIND_VARIABLE),
    )
    return None


@contextlib.contextmanager
def _deadline(seconds: float, cause: str) -> Iterator[None]:
    timer = threading.Timer(seconds, _end, [cause])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _end(cause: str) -> NoReturn:
    """From any thread: the main one may be blocked on the missing host."""
    print(f"\nerror: {cause}; start the same command on every host to continue", file=sys.stderr)
    sys.stderr.flush()
    os._exit(UNFINISHED)

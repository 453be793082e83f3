"""Checks and times the device at hand, and writes what it finds to one small JSON file.

The steps go in order of value. Each has a process of its own, so one that fails or hangs ends
no other. The predictions need no device, and are made meanwhile.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODEL, SMALL_MODEL = "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"

Json = dict[str, Any]


def devices(flags: argparse.Namespace) -> Json:
    from permsnr_jax.engine.backend import environment

    driver = Path("/proc/driver/nvidia/version")
    return environment() | {"driver": driver.exists() and driver.read_text().partition("\n")[0]}


def check(flags: argparse.Namespace) -> Json:
    """The cases of --mode=check, as many as the time allows."""
    from permsnr_jax.commands.check import check_random
    from permsnr_jax.engine.hardware import Hardware
    from permsnr_jax.engine.memory import request_gpu_memory
    from permsnr_jax.engine.mesh import resolve_dtype
    from permsnr_jax.engine.verify import cases

    last_start = time.monotonic() + flags.seconds / 2
    request_gpu_memory(of_free=True)
    hardware = Hardware.at_hand(1)
    dtype = resolve_dtype("auto", hardware.platform.name)
    shares: dict[str, float] = {}
    passed = True
    for arch in cases.architectures()[: 2 if flags.small else None]:
        verdicts = check_random(arch, dtype, 1, hardware)
        passed &= all(verdict.passed for verdict in verdicts)
        shares[arch.family] = max(verdict.error / verdict.tolerance for verdict in verdicts)
        if time.monotonic() > last_start:
            break
    return {"passed": passed, "dtype": dtype.name, "share_of_tolerance": shares}


def command(flags: argparse.Namespace) -> Json:
    import whole_command

    os.environ["TMPDIR"] = str(flags.scratch)  # so that a step that is stopped leaves no weights
    return whole_command.main(["--small"] if flags.small else [])


def sampling(flags: argparse.Namespace) -> Json:
    import gpu_study

    size = ["task.problems=30"]
    if flags.small:
        size = ["task.problems=1", "task.orderings=2", "sampling.max_new_tokens=4"]
    model = SMALL_MODEL if flags.small else MODEL
    arguments = ["--config=d2m4", "--models", model, "--set", *size]
    return {"seconds": gpu_study.main([*arguments, *_how(flags)])}


def long_prompts(flags: argparse.Namespace) -> Json:
    import long_prompts

    small = [f"--model={SMALL_MODEL}", "--only=zero-shot", "--problems=1"]
    arguments = small if flags.small else [f"--model={MODEL}"]
    return {"seconds": long_prompts.main([*arguments, *_how(flags)])}


def _how(flags: argparse.Namespace) -> list[str]:
    return [f"--card={flags.card or 'h100'}", *([] if flags.predict else ["--measure"])]


def parity(flags: argparse.Namespace) -> Json:
    import jax

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    platforms = "cpu" if jax.default_backend() == "cpu" else "cuda,cpu"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "parity and not slow"]
    command.append("tests/engine/test_platforms.py")
    if not flags.small:
        command.append("tests/engine/test_set_attention.py")
    variables = os.environ | {"JAX_PLATFORMS": platforms}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    return {"passed": not done.returncode, "last_lines": done.stdout.splitlines()[-3:]}


# Each with the most of the whole time that it may take.
STEPS: dict[Callable[[argparse.Namespace], Json], float] = {
    devices: 0.1,
    command: 0.55,
    check: 0.3,
    sampling: 0.3,
    long_prompts: 0.3,
    parity: 0.3,
}
PREDICTED = (sampling, long_prompts)


def in_child(name: str, seconds: float, *arguments: str) -> Json:
    if seconds < 1:
        return {"passed": False, "error": "no time was left"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, f"--step={name}", f"--scratch={scratch}"]
        command += [f"--seconds={seconds}", *arguments]
        variables = os.environ | {"HF_HUB_OFFLINE": "1"}
        start = time.monotonic()
        child = subprocess.Popen(command, env=variables, start_new_session=True)
        try:
            found = {"passed": False, "error": f"it ended with status {child.wait(seconds)}"}
        except subprocess.TimeoutExpired:
            found = {"passed": False, "error": f"it was stopped after {seconds:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):  # its own children would hold the card
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        with contextlib.suppress(FileNotFoundError):
            found = json.loads(Path(scratch, "found.json").read_text())
    return found | {"step_seconds": round(time.monotonic() - start)}


def run_step(flags: argparse.Namespace) -> None:
    from permsnr_jax.errors import one_line

    (step,) = (step for step in STEPS if step.__name__ == flags.step)
    try:
        found = {"passed": True} | step(flags)
    except Exception as error:
        found = {"passed": False, "error": f"{type(error).__name__}: {one_line(error)}"}
    (flags.scratch / "found.json").write_text(json.dumps(found))


def card_named(kind: str) -> str | None:
    """The gauge's name for it. Both sizes of A100 call themselves so, with their memory."""
    names = {"H200": "h200", "H100": "h100", "A100": "a100-80" if "80" in kind else "a100-40"}
    return next(
        (card for word, card in (names | {"L4 ": "l4"}).items() if word in f"{kind} "), None
    )


def prove(flags: argparse.Namespace) -> bool:
    end = time.monotonic() + flags.seconds
    report = dict[str, Json]()

    def run(name: str, share: float, *arguments: str) -> Json:
        seconds = min(share * flags.seconds, end - time.monotonic())
        return in_child(name, seconds, *arguments, *(["--small"] if flags.small else []))

    predictions = {}
    card = flags.card
    with ThreadPoolExecutor(len(PREDICTED)) as beside:
        for step, share in STEPS.items():
            print(f"== {(name := step.__name__)}", flush=True)
            on_card = [f"--card={card}"] if card else []
            # A prediction must be over before its step is timed.
            predicted = {"predicted": predictions[name].result()} if name in predictions else {}
            report[name] = run(name, share, *on_card) | predicted
            flags.output.write_text(json.dumps(report, indent=1) + "\n")
            kind = report[name].get("devices", {}).get("kind", "")
            if step is devices and (card := card or card_named(kind)):
                for timed in (step.__name__ for step in PREDICTED):
                    predictions[timed] = beside.submit(
                        run, timed, 0.4, f"--card={card}", "--predict"
                    )
    failed = [name for name, found in report.items() if not found["passed"]]
    print(f"{flags.output} is written. Failed steps: {', '.join(failed) or 'none'}.")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--seconds", type=float, default=530, help="for all the steps together")
    parser.add_argument("--small", action="store_true", help="sizes that a CPU finishes")
    parser.add_argument("--card", help="to predict for, such as h100; by default, the one at hand")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--predict", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.step:
        run_step(flags)
        return 0
    return 0 if prove(flags) else 1


if __name__ == "__main__":
    sys.exit(main())

"""How near a study comes to the rate that server.concurrency allows.

python benchmarks/server_rate.py [CONCURRENCY]

A server on loopback answers each request after 200 ms. The rate is taken from its first request
to its last reply.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import mock_api

DELAY = 0.2  # seconds


def main(concurrency: int) -> None:
    arrivals = []

    def answer(body: dict) -> dict:
        arrivals.append(time.monotonic())
        time.sleep(DELAY)
        return mock_api.says("Answer: 1")

    with mock_api.api(answer) as server, tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "permsnr_jax.main", "--config=d2m4", server.flag]
        command += ["--config.models=server:mock", f"--config.server.concurrency={concurrency}"]
        command += [f"--config.task.problems={2 * concurrency}", f"--workdir={workdir}"]
        subprocess.run(command, check=True, capture_output=True)
    rate = len(arrivals) / (max(arrivals) + DELAY - min(arrivals))
    print(
        f"{len(arrivals)} requests at {rate:.1f}/s: {rate * DELAY / concurrency:.0%} of the limit"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 16)

"""Functions for a helper to run. It imports them by name."""

import logging
import os
import signal

from permsnr_jax.errors import ModelError


class OddError(Exception):
    """It can be pickled, but not read back."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def complain(text):
    logging.getLogger("permsnr_jax.errands").warning("%s", text)
    raise ModelError(text)


def fail_oddly():
    raise OddError(1, 2)


def die_once(mark):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def die_in_a_helper(parent):
    if os.getpid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
    return "done here"

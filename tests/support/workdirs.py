"""For tests that make reads and writes fail: the calls to break, and what must survive."""

import builtins
import io
import os
import shutil

CALLS = [(builtins, "open"), (io, "open")]
CALLS += [(os, n) for n in ("open", "stat", "listdir", "scandir", "mkdir", "rename", "replace")]
SMALL = {"task__problems": 2, "task__orderings": 2, "chunk_prompts": 2}


def committed(workdir):
    paths = [*workdir.glob("*/*/chunks/*.json"), *workdir.glob("*/*/pooled/*/*/*")]
    return {path.relative_to(workdir): path.read_bytes() for path in paths}


def copied(source, target):
    """As `cp -r` does it, with new times, so that every state must be read."""
    return shutil.copytree(source, target, copy_function=shutil.copy)

"""Times the plain command on two checkpoints of real size, and watches the card meanwhile.

The weights are random, so every response runs to the token limit. The caches start empty, apart
from the system's own, which may still hold the checkpoints. It needs 25 GB of disk and no network.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tokenizers
from safetensors.numpy import save_file

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.config.paper import paper_models
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import parameter_shapes
from permsnr_jax.models.sources.twin import random_reader
from permsnr_jax.models.weights import origins
from permsnr_jax.tasks.settings import make_settings

COMMAND = [sys.executable, "-m", "permsnr_jax.main", "--config=d3m4"]
MODELS = ("Qwen/Qwen2.5-1.5B-Instruct", "meta-llama/Llama-3.1-8B-Instruct")
SMALL = {"num_hidden_layers": 2, "hidden_size": 384, "intermediate_size": 128, "head_dim": 32}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 128_000
WATCH = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


def made_up_tokenizer() -> str:
    """It knows the task's words, and has as many further tokens as a real one."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    (setting,) = make_settings(TaskOptions(((3, 4),), orderings=1), 0)
    texts = [message["content"] for messages in setting.conversations() for message in messages]
    tokenizer.train_from_iterator(texts, trainer)
    stored = json.loads(tokenizer.to_str())
    known = stored["model"]["vocab"]
    known |= {f"word{number}": number for number in range(len(known), VOCABULARY)}
    return json.dumps(stored)


def write_checkpoint(config: dict[str, Any], tokenizer: str, folder: Path) -> None:
    """With a shard for each of the decoder's parameters."""
    folder.mkdir()
    arch = read_architecture(config)
    read = random_reader(arch, 0, repeating=True)
    shards = {}
    for name, shape in parameter_shapes(arch).items():
        whole = read(name, shape, jnp.dtype("bfloat16"))
        layers = whole if name.startswith("blocks.") else whole[None]
        tensors = {o.name: x for o, x in zip(origins(arch, name, shape), layers, strict=True)}
        save_file(tensors, folder / f"{name}.safetensors")
        shards |= dict.fromkeys(tensors, f"{name}.safetensors")
    for name, content in {
        "config.json": config | {"eos_token_id": None, "transformers_version": "5.0.0"},
        "model.safetensors.index.json": {"weight_map": shards},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
    }.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")


def watched(command: list[str], cache: Path) -> tuple[np.ndarray, list[list[float]], float]:
    """Readings of the card's use, when each model was being measured, and the whole time."""
    readings = []
    start = time.monotonic()

    def watch(lines: Any) -> None:
        readings.extend((time.monotonic() - start, int(line) / 100) for line in lines)

    card = None
    if shutil.which(WATCH[0]):
        card = subprocess.Popen([*WATCH, "--loop-ms=100"], stdout=subprocess.PIPE)
        threading.Thread(target=watch, args=[card.stdout], daemon=True).start()
    windows: list[list[float]] = []
    variables = os.environ | {"XDG_CACHE_HOME": str(cache)}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as run:
        for line in filter(str.strip, run.stderr or ()):
            print(f"{time.monotonic() - start:6.1f} {line.strip()}", flush=True)
            if line.startswith("measuring "):
                windows.append([time.monotonic() - start, np.inf])
            elif line.startswith("loading ") and windows:
                windows[-1][1] = time.monotonic() - start
    seconds = time.monotonic() - start
    if card:
        card.kill()
    if run.returncode:
        raise RuntimeError(f"the command ended with status {run.returncode}")
    return np.reshape(readings, (-1, 2)), windows, seconds


def on_the_card(
    readings: np.ndarray, windows: list[list[float]], tokens: list[int]
) -> dict[str, Any]:
    """A stream lasts from the log's "measuring" to the card's last work on that model."""
    times, use = readings.T
    is_stream = np.zeros(len(times), bool)
    spans = []
    for start, following in windows:
        at_work = times[(start <= times) & (times < following) & (use > 0.75)]
        is_stream |= (start <= times) & (times <= at_work[-1])
        spans.append((at_work[0], at_work[-1]))
    seconds = [end - start for (start, _), (_, end) in zip(windows, spans, strict=True)]
    return {
        "busy_share_in_streams": round(use[is_stream].mean(), 3),
        "busy_share_in_all": round(use.mean(), 3),
        "idle_seconds_between_models": round(spans[1][0] - spans[0][1], 1),
        "new_tokens_per_second": np.divide(tokens, seconds).round().tolist(),
    }


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer", type=Path, help="a tokenizer.json, in place of a made-up one"
    )
    parser.add_argument("--small", action="store_true", help="sizes that a CPU finishes")
    flags = parser.parse_args(arguments)
    tokenizer = flags.tokenizer.read_text("utf-8") if flags.tokenizer else made_up_tokenizer()
    fields = ["sampling.max_new_tokens=256"]
    if flags.small:
        fields = ["sampling.max_new_tokens=4", "task.problems=4", "task.orderings=4", "helpers=2"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, model.partition("/")[2]) for model in MODELS]
        for model, folder in zip(MODELS, folders, strict=True):
            config = paper_models()[model]["config"] | (SMALL if flags.small else {})
            write_checkpoint(config, tokenizer, folder)
        fields.append(f"models={','.join(map(str, folders))}")
        workdir = Path(scratch, "run")
        command = [*COMMAND, f"--workdir={workdir}", *(f"--config.{field}" for field in fields)]
        readings, windows, seconds = watched(command, Path(scratch, "cache"))
        results = ps.open_workdir(workdir)
        tokens = [sum(row["tokens"] for row in results.responses(m)) for m in results.models]
        recorded = json.loads((workdir / "manifest.json").read_text())["seconds"]
    found = {"seconds": round(seconds, 1), "recorded": recorded}
    found |= on_the_card(readings, windows, tokens) if len(readings) and not flags.small else {}
    print(json.dumps(found, indent=1))
    return found


if __name__ == "__main__":
    main()

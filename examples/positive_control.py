"""Trains tiny Llama models until they solve the task, and follows SNR through their checkpoints.

    pip install ".[transformers]"
    python examples/positive_control.py runs/control

One arm sees its rules shuffled. The other sees the reference ordering only, where copying by
position is enough. The first arm's last checkpoints also read the rules as a set.
docs/results.md has the outcome.
"""

import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import permsnr_jax as ps

ARMS = ("shuffled", "reference")
SEEDS = range(3)
STEPS = 1500
CHAINS = 5
VALUES = 201
UNSCORED = -100
WORDS = [*map(str, range(-100, 101)), "F", "G", "Given", "<s>", "</s>"]
F, G, GIVEN, START, END = range(VALUES, len(WORDS))


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Keeps three tokens of each rule, and two of the question."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    kept = tokenizers.Regex(r"[FG](?=\([-\d])|Given|-?\d+")
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(kept, "removed", invert=True)
    # A line for each number: with a space between them, "8 100" would read as 8,100.
    words.decoder = tokenizers.decoders.Replace(tokenizers.Regex("$"), "\n")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        bos_token="<s>",
        eos_token="</s>",
        chat_template="<s>{{ messages[-1].content }}",
    )


class Problems(torch.utils.data.IterableDataset):
    """Fresh problems without end. The response is the intermediate value, then the answer."""

    def __init__(self, arm: str, seed: int) -> None:
        self.arm = arm
        self.rng = np.random.default_rng(seed)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        while True:
            x, y, z = (self.rng.choice(VALUES, CHAINS, replace=False) for _ in range(3))
            rules = np.transpose([[F] * CHAINS, x, y, [G] * CHAINS, y, z]).reshape(-1, 3)
            if self.arm == "shuffled":
                rules = self.rng.permutation(rules)
            # A study asks one question. Asking on about the other chains teaches faster.
            asked = np.transpose([[GIVEN] * CHAINS, x, y, z, [END] * CHAINS])
            tokens = np.array([START, *rules.flat, *asked.flat])
            responses = np.where([False, False, True, True, True], asked, UNSCORED)
            labels = np.array([UNSCORED] * (1 + rules.size) + [*responses.flat])
            yield {"input_ids": tokens, "labels": labels}


def train(root: Path, arm: str, seed: int) -> None:
    folder = root / f"{arm}-{seed}"
    if (folder / f"checkpoint-{STEPS}").exists():
        return
    torch.set_num_threads(1)
    transformers.set_seed(seed)
    shape = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
        initializer_range=0.1,  # the default suits far wider models
        bos_token_id=START,
        eos_token_id=END,
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=64,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        save_steps=100,
        logging_steps=100,
        save_only_model=True,
        disable_tqdm=True,
        use_cpu=True,
        seed=seed,
    )
    transformers.Trainer(
        transformers.LlamaForCausalLM(shape),
        arguments,
        transformers.default_data_collator,
        Problems(arm, seed),
        processing_class=make_tokenizer(),
    ).train()


def study(root: Path) -> None:
    config = ps.default_config()
    runs = [str(root / f"{arm}-{seed}") for arm in ARMS for seed in SEEDS]
    solvers = [f"set:{root}/shuffled-{seed}/checkpoint-{STEPS}" for seed in SEEDS]
    config.models = (*runs, *solvers)
    config.task.settings = ((2, CHAINS - 1),)
    config.sampling.max_new_tokens = 4
    config.sampling.temperature = 0.0
    ps.run(config, root / "study")
    print(root / "study" / "report.html")


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "runs/control")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for training in [pool.submit(train, root, arm, seed) for arm in ARMS for seed in SEEDS]:
            training.result()
    study(root)

"""That the benchmark runs and adds up. No speed is asserted."""

import importlib.util
import json

import pytest
import transformers

import permsnr_jax as ps
from permsnr_jax.bench.subject import shaped_subject
from permsnr_jax.config.paper import paper_models
from tests.support import tiny


@pytest.mark.slow
def test_the_benchmark_reports_every_part(cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("permsnr_jax.bench.timing.CPU_PRODUCTS", [(256,) * 3])
    fields = {
        "bench__rounds": 1,
        "bench__peer_batches": "2,8",
        "bench__devices": 1,
        "bench__trace": True,
    }
    status, output, log = cli(
        "--mode=bench", *tiny.flags(llama, tmp_path, task__problems=2, **fields)
    )
    assert status == 0, log
    (measured,) = json.loads((tmp_path / "bench.json").read_text())["models"].values()
    rows = {(row["part"], row["way"]): row for row in measured["table"]}
    assert cli(*tiny.flags(llama, tmp_path / "run", task__problems=2))[0] == 0
    sampled = sum(row["tokens"] for row in ps.open_workdir(tmp_path / "run").responses())
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    prompts = tokenizer.apply_chat_template(tiny.conversations(2, 4), add_generation_prompt=True)
    read = sum(map(len, prompts["input_ids"]))
    tokens = {"extraction": read, "generation": sampled, "study": sampled}
    for part in tokens:
        ours = rows[part, "ours"]
        (timed,) = measured["parts"][part][0]["rounds"]
        assert timed["tokens"] == tokens[part]
        assert ours["tokens/s"] == pytest.approx(tokens[part] / timed["seconds"])
        assert ours["sharing"] > 1
        assert ours["compile_s"] > 0
        assert ((part, "paper's method") in rows) == bool(importlib.util.find_spec("torch"))
    assert ("extraction", "ours, 1 device(s)") in rows
    assert "of limit" in output
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"task__problems": 1}, "SNRs are not compared"),
        ({"task__design": "independent"}, "SNRs are not compared"),
        ({"sampling__stop": "e,t,a,o,n,s,i"}, "SNRs are within"),
    ],
    ids=["no SNR", "corrected SNR", "stop texts"],
)
def test_a_study_unlike_the_papers_is_timed_on_the_same_work(cli, llama, tmp_path, fields, note):
    pytest.importorskip("torch")
    short = {"bench__rounds": 1, "bench__peer_batches": 2, "bench__peer_ways": "paper"}
    flags = tiny.flags(llama, tmp_path, sampling__temperature=0, **short, **fields)
    status, output, log = cli("--mode=bench", *flags)
    assert status == 0, log
    assert note in output
    (measured,) = json.loads((tmp_path / "bench.json").read_text())["models"].values()
    for ours, theirs in measured["parts"].values():
        assert ours["rounds"][0]["tokens"] == theirs["rounds"][0]["tokens"] > 0


@pytest.mark.slow
def test_the_tuned_peer_takes_prompts_with_no_common_start(llama):
    pytest.importorskip("torch")
    from permsnr_jax.bench import peers

    model, prompts = peers.load(str(llama), "float32"), [[5, 6, 7], [8, 9, 10, 11]]
    pooled = (pool(model, prompts, 2) for pool in (peers.tuned_pool, peers.paper_pool))
    assert tiny.relative_error(*pooled) < 1e-5
    greedy = {"temperature": 0, "repetition_penalty": 1.0, "max_new_tokens": 4}
    tuned, plain = (peers.generate(model, prompts, 2, greedy, (), on) for on in (True, False))
    assert tuned == plain


@pytest.mark.lowest
def test_a_shape_and_its_peer_hold_the_same_random_weights(monkeypatch):
    pytest.importorskip("torch")
    import numpy as np

    from permsnr_jax.backend import workload
    from permsnr_jax.bench import peers
    from permsnr_jax.config.fields import Config, TaskOptions
    from permsnr_jax.engine.runner import Runner
    from permsnr_jax.tasks.settings import make_settings

    monkeypatch.setitem(
        paper_models(), "small", {"config": tiny.CONFIGS["qwen2"] | {"vocab_size": 32_000}}
    )
    dtype, (setting,) = np.dtype("float32"), make_settings(TaskOptions(problems=2, orderings=2), 0)
    subject = shaped_subject("small", setting, Config(), dtype)
    runner = Runner.place(subject.arch, subject.read, dtype, workload(subject.requests, 0))
    ours = [o.pooled[0] for o in sorted(runner.run(subject.requests), key=lambda o: o.index)]
    theirs = peers.tuned_pool(
        subject.load_peer(peers), [r.tokens.tolist() for r in subject.requests], 3
    )
    assert tiny.relative_error(ours, theirs) < 1e-4

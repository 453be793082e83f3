"""A fault in any kind of stored number stops a run on an accelerator, before it is stored."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Request, Steering
from permsnr_jax.engine import backend, driver, platforms, stream
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.verify import compare
from permsnr_jax.study.progress import Bar
from tests.support import tiny
from tests.support.jax_model import load_both

FIELDS = {"controls__forced_choice": True, "controls__poolings": "rules,last_token"}
FIELDS |= {"sampling__repetition_penalty": 1.5, "controls__snr": False, "task__problems": 2}


@pytest.fixture(autouse=True)
def as_gpu(monkeypatch):
    platform = dataclasses.replace(platforms.GPU, tokens=256)
    hardware = dataclasses.replace(Hardware.at_hand(1), platform=platform)
    monkeypatch.setattr(Hardware, "at_hand", lambda: hardware)


def in_trees(change):
    def plant(monkeypatch, build=stream.build_tree):
        def faulty(requests, shapes):
            change(tree := build(requests, shapes))
            return tree

        monkeypatch.setattr(stream, "build_tree", faulty)

    return plant


def in_rows(change):
    def plant(monkeypatch, sample=driver.Driver.sample):
        def faulty(self, per_copy):
            change(per_copy[0])
            return sample(self, per_copy)

        monkeypatch.setattr(driver.Driver, "sample", faulty)

    return plant


def shift(array, by=1):
    array += np.array(by, array.dtype)


FAULTS = {
    "mean": ("pooled states", in_trees(lambda tree: shift(tree.spans[:, 0, 0]))),
    "span": ("further poolings", in_trees(lambda tree: shift(tree.spans[:, 1, 1], -1))),
    "last token": ("further poolings", in_trees(lambda tree: shift(tree.spans[:, 2], -1))),
    "last choice": ("choice scores", in_trees(lambda tree: shift(tree.targets[:, -1, 0]))),
    "position": ("logits", in_rows(lambda rows: shift(rows.position, -1))),
    "draw": ("tokens", in_rows(lambda rows: shift(rows.identity))),
    "penalty": ("tokens", in_rows(lambda rows: rows.history.fill(0))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_any_stored_number_is_found(fault, cli, llama, tmp_path, monkeypatch):
    quantity, plant = FAULTS[fault]
    plant(monkeypatch)
    assert cli(*tiny.flags(llama, tmp_path, **FIELDS))[0] == 1
    assert f"its {quantity} on this device" in ps.open_workdir(tmp_path).failures[str(llama)]
    assert not list(tmp_path.glob("*/*/chunks/*"))


def test_a_loaded_model_is_checked_too(llama, monkeypatch):
    prompts = [[5, 6, 7, 8, 9], [5, 9, 10]]
    for fault, call in {
        "mean": lambda model: model.pool(prompts),
        "position": lambda model: model.generate(prompts, max_new_tokens=8),
    }.items():
        model = ps.load(llama)
        with monkeypatch.context() as patch:
            FAULTS[fault][1](patch)
            for _ in range(2):
                with pytest.raises(ps.ModelError, match=FAULTS[fault][0]):
                    call(model)
        assert len(call(model)) == 2


@pytest.mark.slow
def test_a_model_is_checked_once_and_like_models_share_programs(cli, llama, tmp_path, monkeypatch):
    other = tiny.write(tmp_path / "other", "llama", 1, rope_theta=77.0, max_position_embeddings=999)
    checked, compiled, compute = [], [], compare.compute
    monkeypatch.setattr(compare, "compute", lambda *a: checked.append(a[0].arch) or compute(*a))

    pass_sizes, compile_for = set(), Runner.compile

    def noting_sizes(runner, shapes, generation):
        pass_sizes.add(tuple(shapes.pass_sizes()))
        compile_for(runner, shapes, generation)

    monkeypatch.setattr(Runner, "compile", noting_sizes)

    def count(event, seconds, fun_name="", **_):
        if "backend_compile" in event and fun_name.endswith(("run_layers)", "run_steps)")):
            compiled.append(fun_name)

    fields = FIELDS | {"task__settings": "d2m1,d3m2", "sampling__top_k": 7}
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert cli(*tiny.flags([llama, other], tmp_path / "run", **fields))[0] == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(checked) == len(set(checked)) == 2, "once a model"
    (sizes,) = pass_sizes
    assert sorted(compiled) == ["jit(decode_run_steps)", *["jit(prefill_run_layers)"] * len(sizes)]
    monkeypatch.undo()
    assert cli(*tiny.flags([llama, other], tmp_path / "cpu", **fields))[0] == 0
    tiny.assert_same_results(tmp_path / "run", tmp_path / "cpu")


@pytest.mark.parametrize("new_tokens", [0, 6])
def test_the_stream_goes_on_during_the_check_and_nothing_is_committed(
    new_tokens, cli, llama, tmp_path, monkeypatch
):
    read, all_read, work, verify = [], threading.Event(), Bar.work, backend.verify

    def counting(bar, prompts, tokens):
        work(bar, prompts, tokens)
        read.append(prompts)
        if sum(read) == 24:
            all_read.set()

    def slow(*arguments):
        assert all_read.wait(60)
        assert not list(tmp_path.glob("*/*/chunks/*"))
        return verify(*arguments)

    monkeypatch.setattr(backend, "_CHECKED_AMONG", 2)
    monkeypatch.setattr(backend, "verify", slow)
    monkeypatch.setattr(Bar, "work", counting)
    status, _, log = cli(*tiny.flags(llama, tmp_path, sampling__max_new_tokens=new_tokens))
    assert status == 0, log


@pytest.mark.parametrize("name", ["random:{}", "{}"])
def test_the_check_reads_the_weights_with_the_runs_seed_and_dtype(name, cli, llama, tmp_path):
    fields = {"seed": 3, "dtype": "bfloat16", "sampling__max_new_tokens": 0}
    status, _, log = cli(*tiny.flags(name.format(llama), tmp_path, **fields))
    assert status == 0, log


def test_an_edited_model_is_checked_for_itself(llama, monkeypatch):
    _, model = load_both(llama)
    requests = [Request(np.arange(5, 10))]
    steering = Steering(*(np.ones(s, np.float32) / 9 for s in [(3, 1, 48), (3, 1), (3, 48, 1)]))
    assert len([*model.run(requests, None), *model.steered(steering).run(requests, None)]) == 2
    FAULTS["mean"][1](monkeypatch)
    with pytest.raises(ps.ModelError, match="pooled states"):
        next(model.steered(steering).run(requests, None))

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.commands.check import check_random
from permsnr_jax.engine import driver, platforms, stream
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.verify import cases
from permsnr_jax.engine.verify.plain_layer import rounded
from permsnr_jax.models.families import FAMILIES
from permsnr_jax.models.sources import hub
from tests.support import tiny


def wrong_page(rows):
    """Two rows read each other's first page."""
    table, owner = rows.ownership.pages, rows.ownership.owner
    if table[1, 0]:
        table[[0, 1], 0] = table[[1, 0], 0]
        owner[table[:2, 0]] = 0, 1


def wrong_mask(rows):
    """The first row's first page shows one key less."""
    rows.ownership.start[rows.ownership.pages[0, -1] or 0] += 1


def wrong_position(rows):
    rows.position[0] -= 1


def plant(monkeypatch, fault):
    sample = driver.Driver.sample

    def faulty(self, per_copy):
        fault(per_copy[0])
        return sample(self, per_copy)

    monkeypatch.setattr(driver.Driver, "sample", faulty)


def failed(dtype):
    platform = dataclasses.replace(platforms.GPU, tokens=512)
    hardware = dataclasses.replace(Hardware.at_hand(1), platform=platform)
    verdicts = check_random(cases.architectures()[1], jnp.dtype(dtype), 1, hardware)
    assert len(verdicts) == 6
    return {verdict.quantity for verdict in verdicts if not verdict.passed}


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_passes_and_planted_faults_fail(dtype, monkeypatch, pauses):
    assert failed(dtype) == set()
    assert pauses
    for fault in (wrong_page, wrong_mask, wrong_position):
        with monkeypatch.context() as patch:
            plant(patch, fault)
            assert "logits" in failed(dtype), fault.__name__

    build_tree = stream.build_tree

    def one_token_hidden(requests, shapes):
        tree = build_tree(requests, shapes)
        tree.last[200] = 0
        return tree

    monkeypatch.setattr(stream, "build_tree", one_token_hidden)
    assert "pooled states" in failed(dtype)


def test_rounding_to_8_bits_is_bfloat16():
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    np.testing.assert_array_equal(rounded(values, 8), values.astype(jnp.bfloat16))


def test_every_family_is_a_case():
    found = {arch.family: arch.head_width for arch in cases.architectures()}
    assert found.keys() == FAMILIES.keys() - {
        "gemma3",
        "mistral3",
        "olmo2",
    }  # the same computations as others
    assert set(found.values()) == {64, 96, 128, 256}


@pytest.mark.slow
@pytest.mark.lowest
def test_the_mode_checks_what_is_on_disk_and_asks_no_hub(cli, llama, tmp_path, monkeypatch):
    last = cases.architectures()[-1:]
    monkeypatch.setattr(cases, "architectures", lambda: last)
    monkeypatch.setattr(hub, "http_backoff", None)
    one_device = Hardware.at_hand(1)
    monkeypatch.setattr(Hardware, "at_hand", lambda: one_device)
    arguments = ["--mode=check", *tiny.flags([llama, "org/absent", "gs://b/m"], tmp_path)]
    status, output, log = cli(*arguments)
    report = json.loads((tmp_path / "check.json").read_text())
    assert status == 0, log
    assert report["passed"] is True
    assert list(report["skipped"]) == ["org/absent", "gs://b/m"]
    assert [row["quantity"] for row in report["verdicts"] if row["case"] == str(llama)] == [
        "pooled states",
        "further poolings",
        "SNR",
        "choice scores",
        "logits",
        "tokens",
    ]
    assert "3 of 3 cases pass" in output  # the random model is also read as a set

    plant(monkeypatch, wrong_position)
    status, output, log = cli(*arguments)
    assert status == 1, log
    assert json.loads((tmp_path / "check.json").read_text())["passed"] is False
    assert f"FAILED {llama}: beyond rounding in logits" in output
    assert "as a set: beyond rounding in logits" in output


@pytest.mark.slow
def test_a_run_on_an_accelerator_commits_nothing_that_fails(cli, llama, tmp_path, monkeypatch):
    fields = {"controls__snr": False}
    assert cli(*tiny.flags(llama, tmp_path / "cpu", **fields))[0] == 0
    small_tiles = dataclasses.replace(platforms.TPU, tokens=256)
    as_tpu = dataclasses.replace(Hardware.at_hand(1), platform=small_tiles)
    monkeypatch.setattr(Hardware, "at_hand", lambda: as_tpu)
    assert cli(*tiny.flags(llama, tmp_path / "sound", **fields))[0] == 0
    tiny.assert_same_results(tmp_path / "sound", tmp_path / "cpu")

    for name in ("cpu", "sound"):  # continued responses are checked too
        assert cli("--workdir", tmp_path / name, "--config.sampling.max_new_tokens=9")[0] == 0
    tiny.assert_same_results(tmp_path / "sound", tmp_path / "cpu")

    def all_positions_wrong(rows):
        rows.position[:] -= 1

    plant(monkeypatch, all_positions_wrong)
    assert cli(*tiny.flags(llama, tmp_path / "faulty", **fields))[0] == 1
    assert (
        "logits on this device differ" in ps.open_workdir(tmp_path / "faulty").failures[str(llama)]
    )
    assert not list((tmp_path / "faulty").glob("*/*/chunks/*"))

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import permsnr_jax as ps
from permsnr_jax.backend import Aids, Generation, Request, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.engine.driver import Driver
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.platforms import CPU, GPU, TPU
from permsnr_jax.engine.runner import Runner
from permsnr_jax.models.sources import locate
from tests.support import jax_model, tiny
from tests.support.jax_model import load_both

FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
_rng = np.random.default_rng(1)
_STEM = _rng.integers(3, 380, 100)
REQUESTS = [
    Request(
        np.concatenate(
            [_STEM[: _rng.integers(25, 100)], _rng.integers(3, 380, _rng.integers(0, 60))]
        )
    )
    for _ in range(36)
]
REQUESTS += [REQUESTS[0], Request(_STEM[:25])]  # a duplicate, and a prefix of all the others
STOPS = tuple(range(0, 421, 12))  # so that responses end at many different steps


def run(
    folder, chosen=None, devices=1, parts=1, batch=(0, 0), platform=CPU, row_pages=None, **options
):
    chosen = list(range(len(REQUESTS))) if chosen is None else chosen
    requests = [
        dataclasses.replace(REQUESTS[i], response=options.get("starts", {}).get(i, ()))
        for i in chosen
    ]
    identities = np.array([(0, index, 0) for index in chosen], np.uint32)
    sampling = Sampling(1.0, max_new_tokens=40, repetition_penalty=1.2)
    generation = Generation(sampling, options.get("stops", STOPS), identities)
    placed = Runner.place(
        *locate(str(folder)).open_weights(),
        FLOAT32,
        workload(requests, 40),
        parts,
        BatchOptions(*batch),
        dataclasses.replace(Hardware.at_hand(devices), platform=platform),
    )
    sizes = placed.shapes_for(requests, generation)
    if row_pages:
        sizes = dataclasses.replace(sizes.with_pool(sizes.slots, row_pages), overbooks=True)
    placed.compile(sizes, generation)
    outcomes = list(placed.run(requests, generation, sizes))
    assert sorted(outcome.index for outcome in outcomes) == list(range(len(chosen)))
    return {chosen[outcome.index]: outcome for outcome in outcomes}


def assert_same(found, expected):
    for index, outcome in found.items():
        assert tiny.relative_error(outcome.pooled, expected[index].pooled) < 1e-5
        assert (outcome.tokens, outcome.finished) == (
            expected[index].tokens,
            expected[index].finished,
        )


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("engine"), "gemma3_text", tie_word_embeddings=False)
    return folder, run(folder)


def test_a_cpus_pool_grows_and_shrinks_with_its_use(windowed, monkeypatch):
    sizes, sample = [], Driver.sample

    def recording(driver, rows):
        sizes.append(len(rows[0].ownership.owner))
        return sample(driver, rows)

    expected = run(windowed[0], stops=())
    monkeypatch.setattr(Driver, "sample", recording)
    platform = dataclasses.replace(CPU, page=16, row_multiple=8, shrink=0.3, least_pool=20)
    assert_same(run(windowed[0], devices=2, batch=(0, 16), platform=platform, stops=()), expected)
    assert sizes[0] < max(sizes) > sizes[-1]


def test_responses_end_at_a_stop_token_or_the_limit(windowed):
    outcomes = windowed[1].values()
    assert len({len(outcome.tokens) for outcome in outcomes}) > 8
    for outcome in outcomes:
        assert outcome.finished == (len(outcome.tokens) < 40)
        assert not set(outcome.tokens) & set(STOPS)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [
        {"batch": (1, 1)},
        {"batch": (5, 3)},
        {"batch": (38, 16)},
        {"chosen": [30, 7, 2]},
        {"devices": 4, "batch": (3, 2)},
        {"devices": 4, "parts": 4},
    ],
    ids=[
        "one at a time",
        "refilled slots",
        "fewer slots than prompts",
        "other neighbours",
        "4 devices",
        "split in 4",
    ],
)
def test_batching_and_devices_change_nothing(windowed, options):
    assert_same(run(windowed[0], **options), windowed[1])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("platform", [CPU, GPU, TPU], ids=["cpu", "gpu", "tpu"])
def test_pauses_change_nothing(windowed, platform, pauses):
    """In bfloat16 a row's place alters its rounding, so test_platforms compares logits there."""
    # Small pages, so that many are taken, and one size of program, so that none rounds otherwise.
    platform = dataclasses.replace(
        platform, page=8, page_run=min(platform.page_run, 16), tokens=256, shrink=1
    )
    options = {"devices": 2, "batch": (8, 8), "platform": platform, "stops": (12,)}
    roomy = run(windowed[0], **options)
    assert not pauses
    short = run(windowed[0], row_pages=8, **options)
    assert len(set(pauses)) > 1
    assert_same(short, roomy)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("platform", [CPU, GPU, TPU], ids=["cpu", "gpu", "tpu"])
def test_a_response_goes_on_from_where_it_was_cut_off(windowed, platform):
    starts = {i: tuple(o.tokens[: min(i, 39)]) for i, o in windowed[1].items()}
    platform = dataclasses.replace(platform, tokens=256, page=16, shrink=1)
    assert_same(run(windowed[0], platform=platform, batch=(5, 8), starts=starts), windowed[1])


def test_the_next_round_starts_before_the_last_is_read(windowed, monkeypatch):
    events, sample = [], Driver.sample

    class Unread:
        def __init__(self, tokens):
            self.tokens = tokens

        def __array__(self, *_, **__):
            events.append("read")
            return np.asarray(self.tokens)

    def recording(self, rows):
        events.append("start")
        tokens, logits = sample(self, rows)
        return Unread(tokens), logits

    monkeypatch.setattr(Driver, "sample", recording)
    assert_same(run(windowed[0], platform=dataclasses.replace(TPU, tokens=256)), windowed[1])
    assert events[:5] == ["start", "start", "read", "start", "read"]


@pytest.mark.slow
def test_when_memory_runs_out_the_rest_runs_in_a_smaller_pool(windowed, monkeypatch):
    pools, pages = [], {}
    start, sample = Driver.__init__, Driver.sample

    def recording(self, stacks, mesh, shapes, sampling):
        pages[self] = shapes.pages
        start(self, stacks, mesh, shapes, sampling)

    def short_of_memory(self, rows):
        pools.append(pages[self])
        if len(pools) > 20 and pools[-1] >= enough * pools[0]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return sample(self, rows)

    monkeypatch.setattr(Driver, "__init__", recording)
    monkeypatch.setattr(Driver, "sample", short_of_memory)
    enough = 1
    assert_same(run(windowed[0], batch=(5, 3)), windowed[1])
    assert pools[-1] < pools[0]
    enough = 0
    with pytest.raises(ps.ModelError, match="out of memory"):
        run(windowed[0], batch=(1, 1))


def test_an_accelerator_compiles_each_program_once_while_its_weights_load(tmp_path):
    compiled = []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    def reading(*parameter):
        deadline = time.monotonic() + 60
        while "jit(pages_put)" not in compiled and time.monotonic() < deadline:
            time.sleep(0.05)
        assert "jit(pages_put)" in compiled
        return read(*parameter)

    arch, read = locate(str(tiny.write(tmp_path, "llama", intermediate_size=72))).open_weights()
    platform = dataclasses.replace(GPU, row_multiple=2, shrink=0.3, page=32, tokens=512)
    hardware = dataclasses.replace(Hardware.at_hand(2), platform=platform)
    requests = [dataclasses.replace(r, continuations=(np.array([5, 6]),)) for r in REQUESTS]
    generation = Generation(Sampling(max_new_tokens=9), (), np.zeros((len(requests), 3), np.uint32))
    work, aids = workload(requests, 9), Aids(stream=(requests, generation))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        runner = Runner.place(arch, reading, FLOAT32, work, 1, BatchOptions(7, 6), hardware, aids)
        while_loading = list(compiled)
        assert len(list(runner.run(requests, generation))) == len(requests)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    shapes = runner.shapes_for(requests, generation)
    assert compiled == while_loading
    assert compiled.count("jit(prefill_run_layers)") == len(shapes.pass_sizes()) == 2
    assert compiled.count("jit(decode_run_steps)") == len(shapes.extents()) > 1


def test_a_response_stops_at_the_context_length(tmp_path):
    model = ps.load(tiny.write(tmp_path, "gpt2", n_positions=16))
    replies = model.generate([[5] * 12, [5] * 16], max_new_tokens=50, temperature=0.0)
    assert [(len(reply.tokens), reply.finished) for reply in replies] == [(4, False), (1, False)]
    with pytest.raises(ps.ModelError, match="17 tokens, past the context length of 16"):
        model.pool([[5] * 17])


@pytest.mark.slow
def test_bfloat16_stays_close_and_widens_neither_weights_nor_pool(tmp_path):
    folder = tiny.write(tmp_path, "llama", num_hidden_layers=24, vocab_size=128 * 1024)
    prompts = [request.tokens for request in REQUESTS[:2]]
    half, in_engine = load_both(folder, dtype="bfloat16")
    assert 1e-4 < tiny.relative_error(half.pool(prompts), ps.load(folder).pool(prompts)) < 0.05
    assert len(half.generate(prompts[:1], max_new_tokens=3)[0].tokens) == 3
    placed = in_engine.runner
    sizes = placed.shapes_for(REQUESTS[:1], Generation(Sampling(), (), np.zeros((1, 3))))
    traced = jax_model.traced(placed.stacks[0], placed.mesh, sizes.with_pool(sizes.slots, 2000))
    table = placed.stacks[0].embedding.get_value().nbytes
    for name in ("start_pass", "pass_layers", "start_round", "put_pages"):
        memory = traced[name].lower().compile().memory_analysis()
        assert memory.temp_size_in_bytes < table, name
    traced = jax_model.traced(placed.stacks[0], placed.mesh, sizes)
    assert traced["run_steps"].lower().compile().memory_analysis().temp_size_in_bytes < table


def test_cpu_devices_share_one_copy_of_the_weights(llama):
    _, in_engine = load_both(llama)
    for parameter in jax.tree.leaves(in_engine.runner.stacks):
        shards = parameter.addressable_shards
        assert (len(shards), len({s.data.unsafe_buffer_pointer() for s in shards})) == (4, 1)

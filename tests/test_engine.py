import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import permsnr_jax as ps
from permsnr_jax.analysis.stories import story_states
from permsnr_jax.backend import Generation, Request, Workload, workload
from permsnr_jax.config.fields import BatchOptions, Sampling
from permsnr_jax.config.paper import paper_models
from permsnr_jax.engine import shapes, tracing
from permsnr_jax.engine.driver import Driver
from permsnr_jax.engine.hardware import Hardware
from permsnr_jax.engine.intake import Intake
from permsnr_jax.engine.platforms import CPU, GPU, TPU
from permsnr_jax.engine.runner import Runner
from permsnr_jax.engine.sampler import NOT_FINITE, choose, draw
from permsnr_jax.engine.tree import build_tree, count_nodes
from permsnr_jax.models.families import read_architecture
from permsnr_jax.models.placement import abstract_decoder
from permsnr_jax.models.sources import locate

FLOAT32, BFLOAT16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
ARCH = read_architecture(tiny.CONFIGS["llama"])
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
    sizes = sizes.with_pool(sizes.slots, row_pages) if row_pages else sizes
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
    pools, sample = [], Driver.sample

    def short_of_memory(self, rows):
        pools.append(self._shapes.pages)
        if len(pools) > 20 and pools[-1] >= enough * pools[0]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return sample(self, rows)

    monkeypatch.setattr(Driver, "sample", short_of_memory)
    enough = 1
    assert_same(run(windowed[0], batch=(5, 3)), windowed[1])
    assert pools[-1] < pools[0]
    enough = 0
    with pytest.raises(ps.ModelError, match="out of memory"):
        run(windowed[0], batch=(1, 1))


@pytest.mark.slow
def test_an_accelerator_compiles_each_program_once_and_before_its_pool(tmp_path):
    compiled = []

    def listen(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    folder = tiny.write(tmp_path, "llama", intermediate_size=72)
    platform = dataclasses.replace(GPU, row_multiple=2, shrink=0.3, page=32, tokens=512)
    jax.monitoring.register_event_duration_secs_listener(listen)
    run(folder, batch=(7, 6), devices=2, platform=platform, row_pages=3)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled[-1] == "jit(programs_empty_pool)"
    assert (compiled.count("jit(prefill_run_layers)"), compiled.count("jit(decode_run_steps)")) == (
        1,
        2,
    )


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
    half = ps.load(folder, dtype="bfloat16")
    assert 1e-4 < tiny.relative_error(half.pool(prompts), ps.load(folder).pool(prompts)) < 0.05
    assert len(half.generate(prompts[:1], max_new_tokens=3)[0].tokens) == 3
    placed = half._loaded.runner
    sizes = placed.shapes_for(REQUESTS[:1], Generation(Sampling(), (), np.zeros((1, 3))))
    traced = tracing.trace_programs(
        placed.stacks[0], placed.mesh, sizes.with_pool(sizes.slots, 2000), Sampling()
    )
    table = placed.stacks[0].embedding.get_value().nbytes
    for name in ("start_pass", "pass_layers", "start_round", "put_pages"):
        memory = traced[name].lower().compile().memory_analysis()
        assert memory.temp_size_in_bytes < table, name
    traced = tracing.trace_programs(placed.stacks[0], placed.mesh, sizes, Sampling())
    assert traced["run_steps"].lower().compile().memory_analysis().temp_size_in_bytes < table


def test_cpu_devices_share_one_copy_of_the_weights(llama):
    for parameter in jax.tree.leaves(ps.load(llama)._loaded.runner.stacks):
        shards = parameter.addressable_shards
        assert (len(shards), len({s.data.unsafe_buffer_pointer() for s in shards})) == (4, 1)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12),
    st.integers(1, 4),
    st.integers(1, 12),
)
def test_each_distinct_prefix_is_one_node(prompts, trees, most):
    requests = [Request(np.array(prompt)) for prompt in prompts]
    sizes = shapes.make_shapes(workload(requests, 0), ARCH, CPU, most, 0)
    assert count_nodes(requests) == len(
        {tuple(p[:n]) for p in prompts for n in range(1, len(p) + 1)}
    )
    sizes = dataclasses.replace(sizes, platform=dataclasses.replace(CPU, tokens=8))
    intake, runs = Intake(requests, trees, sizes), []
    while intake.waiting:
        runs += intake.next_batch()
    assert sorted(index for each in runs for index in each) == list(range(len(prompts)))
    for each in runs:
        tree = build_tree([requests[index] for index in each], sizes)
        assert tree.used[0] == count_nodes([requests[index] for index in each])
        for path, index in zip(tree.path_of, each, strict=False):
            nodes = np.flatnonzero((tree.first <= path) & (path < tree.last))
            assert tree.tokens[nodes].tolist() == prompts[index]
            assert tree.positions[nodes].tolist() == list(range(len(nodes)))


def filtered(logits, seen, sampling):
    """The distribution to sample from, by sorting, in float64."""
    penalty = sampling.repetition_penalty
    logits = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
    order = np.argsort(-logits)[: sampling.top_k or None]
    weights = special.softmax(logits[order].astype(np.float64) / sampling.temperature)
    kept = np.searchsorted(np.cumsum(weights), sampling.top_p) + 1
    result = np.zeros(len(logits))
    result[order[:kept]] = weights[:kept] / weights[:kept].sum()
    return result


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    common = probabilities * len(tokens) >= 5
    assert counts[probabilities * len(tokens) > 20].all()
    observed = np.append(counts[common], counts[~common].sum())
    expected = np.append(probabilities[common], probabilities[~common].sum()) * len(tokens)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.3, 5, 1.0, 1.4),
        Sampling(0.9, 0, 0.8),
        Sampling(1.0, 0, 1.0),
        Sampling(1.5, 7, 0.6, 1.3),
    ],
)
def test_choices_follow_the_filtered_distribution(sampling):
    rng, draws = np.random.default_rng(0), 6000
    logits, seen = rng.normal(0, 2, 2001).astype(np.float32), rng.random(2001) < 0.5
    identities = np.stack(
        np.broadcast_arrays(0, np.arange(draws) // 200, np.arange(draws) // 10 % 20), 1
    )
    uniform = draw(jnp.uint32(identities), jnp.arange(draws) % 10)
    tiled = (np.tile(row[:, None], draws) for row in (logits, seen))
    tokens = jax.jit(choose, static_argnums=3)(*tiled, uniform, sampling)
    assert_drawn_from(np.asarray(tokens), filtered(logits, seen, sampling))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.0), Sampling(1.0, 0)])
def test_logits_that_are_not_finite_choose_no_token(sampling):
    logits = jnp.zeros((300, 3)).at[200].set(np.array([np.nan, np.inf, 99]))
    tokens = choose(logits, None, jnp.full(3, 0.5), sampling)
    assert tokens.tolist() == [NOT_FINITE, NOT_FINITE, 200]


@pytest.mark.slow
def test_a_models_samples_follow_its_logits(llama):
    from safetensors.numpy import load_file

    model = ps.load(llama)
    # Pooled over one token, the last level is the state that the head reads.
    logits = (
        load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
        @ model.pool([[9]])[0, -1]
    )
    logits[[tiny.EOS, tiny.END_OF_TURN]] = -np.inf
    replies = model.generate([[9]] * 1500, max_new_tokens=1, temperature=1.5, top_k=12, top_p=0.9)
    tokens = [reply.tokens[0] for reply in replies]
    assert_drawn_from(tokens, filtered(logits, False, Sampling(1.5, 12, 0.9)))
    assert tokens != [
        r.tokens[0]
        for r in model.generate(
            [[9]] * 1500, max_new_tokens=1, temperature=1.5, top_k=12, top_p=0.9, seed=1
        )
    ]


@pytest.mark.parametrize(
    ("model", "parts"), [("Qwen/Qwen2.5-3B-Instruct", 1), ("meta-llama/Llama-3.1-8B-Instruct", 2)]
)
def test_the_smallest_split_that_fits_is_chosen(model, parts):
    arch, work = read_architecture(paper_models()[model]["config"]), Workload(5000, 270, 80, 1024)
    assert shapes.choose_parts(work, arch, BFLOAT16, TPU, 4, 16 << 30) == parts
    with pytest.raises(ps.ModelError, match="larger devices"):
        shapes.choose_parts(work, arch, BFLOAT16, TPU, 4, 1 << 30)


@pytest.mark.parametrize(
    ("model", "prompts", "slots"),
    [("1.5B", 15_000, 2048), ("1.5B", 5000, 1024), ("7B", 15_000, 1024)],
)
def test_a_long_stream_gets_more_slots_where_the_pool_can_keep_them_busy(model, prompts, slots):
    arch = read_architecture(paper_models()[f"Qwen/Qwen2.5-{model}-Instruct"]["config"])
    work, hopper = Workload(prompts, 270, 80, 1024), dataclasses.replace(GPU, kernel=True)
    found = shapes.choose_shapes(
        work, shapes.Split(arch), BFLOAT16, hopper, 1, 50 << 30, BatchOptions()
    )
    assert found.slots == slots


def test_batches_shrink_to_the_memory_at_hand():
    split, work = shapes.Split(ARCH), Workload(5000, 270, 80, 200)

    def chosen(budget, options=(0, 0)):
        return shapes.choose_shapes(work, split, FLOAT32, CPU, 1, budget, BatchOptions(*options))

    large, small = chosen(1 << 40), chosen(5 << 20)
    assert small.working_bytes(split, FLOAT32) <= 5 << 20 < large.working_bytes(split, FLOAT32)
    assert chosen(5 << 20, (64, 0)).prompts == 64
    with pytest.raises(ps.ModelError, match="one prompt needs"):
        chosen(1000)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowered_programs_keep_float32_where_it_matters(platform):
    from permsnr_jax.analysis import controls, snr

    def lowered(traced):
        return traced.lower(lowering_platforms=(platform,)).as_text().splitlines()

    work = dataclasses.replace(Workload(64, 100, 20, 8), poolings=3)
    sizes = shapes.make_shapes(work, ARCH, TPU if platform == "tpu" else GPU, 8, 8)
    mesh = Hardware.at_hand().mesh_for(ARCH, BFLOAT16, work, 0)
    traced = tracing.trace_programs(abstract_decoder(ARCH, mesh, BFLOAT16), mesh, sizes, Sampling())
    states = jax.ShapeDtypeStruct((5, 4, 48), FLOAT32)
    traced["snr"] = snr.layer_terms.trace(states)
    traced["variants"] = controls._variants.trace(states)
    traced["controls"] = controls._against_null.trace(
        story_states(np.zeros((5, 4, 48), np.float32), range(5)), np.zeros((2, 5, 4), np.int32)
    )
    lines = {name: lowered(program) for name, program in traced.items()}

    for name, program in lines.items():
        for line in program:
            if "dot_general" in line and "xf32>" in line.rpartition("->")[0]:
                assert "precision = [HIGHEST, HIGHEST]" in line, name
    pooling = f"-> tensor<{sizes.prompts * 3}x48xf32>"
    products = [line for line in lines["pass_layers"] if "dot_general" in line and pooling in line]
    assert products
    analysis = lines["snr"] + lines["controls"] + lines["variants"]
    assert not any("bf16" in line for line in products + analysis)
    for name in ("start_pass", "start_round", "run_steps"):
        (cosine,) = [index for index, line in enumerate(lines[name]) if "stablehlo.cosine" in line]
        assert "stablehlo.multiply" in lines[name][cosine - 1]
        assert not any("bf16" in line for line in lines[name][cosine - 5 : cosine + 1])

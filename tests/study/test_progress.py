from permsnr_jax.study import progress


def test_the_first_estimate_leaves_out_compiling(monkeypatch):
    now = [1000.0]  # the first batch comes after a long wait
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(100, (0, 1)) as bar:
        for batch in range(2):
            assert "<?" in str(bar)
            now[0] += 20 * batch
            for _ in range(10):
                bar.advance()
        assert "<02:40" in str(bar)


def test_the_bar_moves_as_tokens_are_made(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(30, (0, 1), limit=100) as bar:
        bar.work(30, 0)
        for _ in range(30):
            now[0] += 2
            bar.work(0, 30)
        assert "65%" in str(bar)
        assert "0/30 prompts, 15 tokens/s" in str(bar)


def test_the_bar_of_a_model_in_the_papers_study_fits_80_columns(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.Bar(15000, (0, 1), limit=1024) as bar:
        bar.ncols = 79
        for _ in range(12000):
            now[0] += 0.02
            bar.work(1, 350)
            bar.advance(350)
        assert str(bar).endswith("12000/15000 prompts, 17,500 tokens/s [00:00<01:00, study 80%]")

from permsnr_jax.workdir.store import folder_name


def test_distinct_models_get_distinct_safe_folders():
    names = ["a/b", "a--b", "a/b@v1", "./a/b", "/a/b", "x/a/b", "random:a/b", "..", "a-/b", "a/-b"]
    folders = set(map(folder_name, names))
    assert len(folders) == len(names)
    assert not any("/" in folder or folder.startswith(".") for folder in folders)

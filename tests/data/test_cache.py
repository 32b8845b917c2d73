import gzip
import io
import os
import random
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet
import pytest
from data.helpers import prepare_with_overrides
from support import generate_story, run_command, write_config

from minillama import UserError, atomic, cache
from minillama.cache import ensure_cached
from minillama.config_loading import load_config
from minillama.data import cleaning
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import RunStart, prepare_data

needs_posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions")


def test_token_cache_invalidated_by_text_settings_or_tokenizer(config, text_file):
    def get_token_file(*overrides, tokenizer=None):
        path = (
            prepare_with_overrides(config, *overrides, tokenizer=tokenizer)
            .parts["train"][0]
            .ids.filename
        )
        return path, path.stat().st_mtime_ns

    first = get_token_file()
    assert get_token_file("train.lr=0.5", "model.max_seq_len=8") == first
    others = [
        get_token_file("data.validation=0.2"),
        get_token_file("sources.story.drop_blank_lines=true"),
        get_token_file(tokenizer=Tokenizer.train([generate_story(0).upper()], 320)),
    ]
    original_stat = text_file.stat()  # the edit changes neither the size nor the mtime
    text_file.write_bytes(generate_story(0).replace("fox", "cat").encode())
    os.utime(text_file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert len({first, *others, get_token_file()}) == 5


@pytest.mark.parametrize("tokenizer", [None, Tokenizer.train(["text"], 258)])
def test_decoding_error_reports_line_and_leaves_no_cache_entry(config, text_file, tokenizer):
    text_file.write_bytes(b"some text\n" * 200_000 + b"\xff\n")
    with pytest.raises(UserError, match=r"story\.txt, line 200001"):
        prepare_with_overrides(config, "data.validation=0", tokenizer=tokenizer)
    assert all(path.suffix == ".lock" for path in load_config(config).cache_dir.glob("*/*"))


def prepare_batch(config, *overrides):
    """Fill every kind of entry except downloads, and return a batch that depends on them all."""
    config = load_config(config, ["data.packing=documents", *overrides])
    return prepare_data(RunStart(config)).mixture.get_batch(0, 64).inputs.tolist()


def add_entry(directory, key, size=100):
    return ensure_cached(directory, key, lambda path: path.write_bytes(bytes(size)))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def encode_parquet(text):
    pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.txt", str.encode),
        ("a.txt.gz", lambda text: gzip.compress(text.encode())),
        ("a.csv", lambda text: f"text\n{text}".encode() if text else b""),
        ("a.parquet", encode_parquet),
    ],
)
@pytest.mark.parametrize("edited_text", ["", "edited"])
def test_file_changed_during_prepare_is_not_cached(
    read_records, monkeypatch, tmp_path, name, encode, edited_text
):
    original, read_chunks = encode("stored"), cleaning.read_chunks

    def read_edited_file(*args):
        (tmp_path / name).write_bytes(encode(edited_text))
        yield from read_chunks(*args)
        (tmp_path / name).write_bytes(original)

    with monkeypatch.context() as patch:
        patch.setattr(cleaning, "read_chunks", read_edited_file)
        with pytest.raises(UserError, match=f"{name}: the file changed while it was being read"):
            read_records(name, original)
    assert [text.strip() for text in read_records(name, original)] == ["stored"]


def test_any_damaged_file_is_rebuilt_with_note(config, text_file, capsys):
    text_file.write_text(generate_story(0, 60), "utf-8")
    expected, root, rng = prepare_batch(config), load_config(config).cache_dir, random.Random(0)
    files = [
        path
        for path in sorted(root.rglob("*"))
        if path.is_file() and path.stat().st_size and path.suffix != ".lock"
    ]
    assert {path.relative_to(root).parts[0] for path in files} == {*cache.ENTRY_KINDS[:4]}
    for path in files:
        content, status = path.read_bytes(), path.stat()
        damaged = rng.choice([b"", content[:-2], bytes(len(content)), content + b"1", None])
        if damaged is None:
            path.unlink()
        else:
            path.write_bytes(damaged)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert prepare_batch(config) == expected
        assert capsys.readouterr().err.count("is damaged; rebuilding") == 1, path
        assert path.suffix == ".manifest" or path.read_bytes() == content


@needs_posix
def test_large_file_is_checksummed_only_after_its_timestamps_change(tmp_path, monkeypatch):
    entry, checksum_file, read_files = add_entry(tmp_path, 0), atomic.checksum_file, []
    monkeypatch.setattr(cache, "_ALWAYS_CHECKSUM_BYTES", 10)
    monkeypatch.setattr(
        atomic, "checksum_file", lambda path: read_files.append(path) or checksum_file(path)
    )
    add_entry(tmp_path, 0)
    assert read_files == []
    os.utime(entry, (0, 0))
    for _ in range(2):
        add_entry(tmp_path, 0)
    assert read_files == [entry]
    time.sleep(0.02)  # longer than the resolution of ctime
    entry.write_bytes(b"1" * 100)
    os.utime(entry, (0, 0))
    assert add_entry(tmp_path, 0).read_bytes() == bytes(100)


def test_concurrent_users_rebuild_damaged_entry_once(tmp_path):
    add_entry(tmp_path, 0).write_bytes(b"damaged")
    builds = []

    def write_entry(path):
        builds.append(path.write_bytes(b"rebuilt"))
        time.sleep(0.05)

    with ThreadPoolExecutor(4) as executor:
        paths = executor.map(lambda _: ensure_cached(tmp_path, 0, write_entry), range(4))
        assert [path.read_bytes() for path in paths] == [b"rebuilt"] * 4
    assert len(builds) == 1


def test_entry_in_use_survives_concurrent_deletion(tmp_path):
    def use_or_delete(index):
        if index % 3 == 0:
            list(map(cache.delete_entry, cache.list_entries(tmp_path)))
        path = add_entry(tmp_path, 0)
        time.sleep(0.001)
        return path.read_bytes()

    with ThreadPoolExecutor(3) as executor:
        assert set(executor.map(use_or_delete, range(60))) == {bytes(100)}


@needs_posix
@pytest.mark.parametrize("name", [".minillama-cache", "custom"])
def test_new_and_existing_caches_are_private(config, tmp_path, name):
    root = tmp_path / name
    prepare_batch(config, f"data.cache_dir={root}")
    expected = {path: 0o700 if path.is_dir() else 0o600 for path in [root, *root.rglob("*")]}
    assert {path: get_mode(path) for path in expected} == expected
    for path in expected:
        path.chmod(0o755 if path.is_dir() else 0o644)
    prepare_with_overrides(config, f"data.cache_dir={root}")  # does not use the packing
    expected[root] = 0o755 if name == "custom" else 0o700  # the user may have created it
    assert {path: get_mode(path) for path in expected} == expected


@needs_posix
def test_cache_in_user_directory_leaves_user_files_unchanged(config, tmp_path, capsys):
    root = tmp_path / "home"
    directories = [root, root / "text", root / "tokens", root / "downloads"]
    files = [root / "text" / "notes.txt", root / "downloads" / ("0" * 32), root / "a.lock"]
    for path in directories + files:
        path.mkdir() if path in directories else path.write_text("mine")
        path.chmod(0o755)
    for _ in range(2):
        prepare_batch(config, f"data.cache_dir={root}")
    assert {get_mode(path) for path in root.glob("text/[0-9a-f]*")} == {0o600, 0o700}
    run_command(capsys, "cache", root, "--clear")
    assert {path for path in root.rglob("*") if path.is_file()} == set(files)
    assert {get_mode(path) for path in directories + files} == {0o755}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="drops a Linux capability")
def test_read_only_cache_is_read_and_a_miss_names_the_cause(config, tmp_path):
    prepare_batch(config)
    root = load_config(config).cache_dir
    script = """
import sys
from minillama.cli import main
print([main([*sys.argv[1:], "data.packing=documents", f"data.validation={v}"]) for v in (0.1, 0.2)])
"""

    def drop_permission_override():
        import ctypes

        pr_capbset_drop, cap_dac_override = 24, 1  # so that file modes also bind root
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override)

    subprocess.run(["chmod", "-R", "a-w", root], check=True)
    arguments = ["prepare", "--config", write_config(config, tmp_path / "c.toml")]
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        capture_output=True,
        text=True,
        preexec_fn=drop_permission_override,
    )
    subprocess.run(["chmod", "-R", "u+w", root], check=True)
    assert process.stdout.endswith("[0, 2]\n"), process.stderr
    assert f"error: cannot write {root}/text/" in process.stderr
    assert process.stderr.endswith("Permission denied\n")


def test_eviction_bounds_cache_and_keeps_recent_large_and_leased_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_EVICTION_MIN_BYTES", 10_000)
    derived_path = add_entry(tmp_path, "in use", 2000).parent  # holds the lease
    in_use, large = cache.list_entries(tmp_path)[0], Path(add_entry(tmp_path, "large", 50_000))
    reused, small_entries = Path(add_entry(tmp_path, "reused", 2000)), []
    for key in range(12):
        time.sleep(0.005)
        ensure_cached(tmp_path, "reused", lambda _: pytest.fail("the entry was evicted"))
        small_entries.append(Path(add_entry(tmp_path, key, 2000)))
    assert set(cache.list_entries(tmp_path)) == {in_use, large, reused, *small_entries[-4:]}
    del derived_path
    newest = add_entry(tmp_path, "larger", 250_000)
    assert {path.stem for path in tmp_path.iterdir()} == {newest.name}


def test_eviction_deletes_partial_entries_and_never_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_EVICTION_MIN_BYTES", 1)
    (tmp_path / f"{'a' * 32}.lock").touch()
    (partial := tmp_path / f".{'a' * 32}.partial").mkdir()
    add_entry(tmp_path, 0)
    assert not partial.exists()
    downloads = [tmp_path / "downloads" / (digit * 32) for digit in "12"]
    for entry, size in zip(downloads, (1, 10_000), strict=True):
        cache.ensure_downloaded(entry, lambda path, size=size: path.write_bytes(bytes(size)))
    assert all(entry.exists() for entry in downloads)


def test_cache_command_reports_and_clears_default_caches(config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    config = load_config(config, ["run.dir=runs/a", "data.packing=documents"])
    prepared = prepare_data(RunStart(config))
    download = config.cache_dir / "downloads" / ("1" * 32)
    cache.ensure_downloaded(download, lambda path: path.write_text("text"))
    kernel = Path(add_entry(cache.get_kernel_directory(), 0, 2_500_000))
    assert f"{kernel.parent}: 2.50MB" in run_command(capsys, "cache").out

    def list_kinds():
        return {path.parent.name for path in config.cache_dir.glob("*/*")}

    assert "3 entries that are in use" in run_command(capsys, "cache", "--clear").err
    assert (list_kinds(), kernel.exists()) == ({"text", "tokens", "packings", "downloads"}, False)
    del prepared
    run_command(capsys, "cache", "--clear", "--keep-downloads")
    assert list_kinds() == {"downloads"}
    run_command(capsys, "cache", "--clear")
    assert list_kinds() == set()


def test_cache_command_finds_cache_of_run_config_or_directory(trained_run, tmp_path, capsys):
    root = trained_run.parent / ".minillama-cache"
    config = {"sources": {"s": {"files": "a.txt"}}, "data": {"cache_dir": str(root)}}
    names = [trained_run, trained_run / "config.toml", root, root.parent]
    for name in [*names, write_config(config, tmp_path / "c.toml")]:
        lines = run_command(capsys, "cache", name).out.splitlines()
        assert lines[0].startswith(f"{root}: ")
        assert lines[1].split()[0] == "text"
    assert "missing" in run_command(capsys, "cache", tmp_path / "missing", status=2).err

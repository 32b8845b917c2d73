"""The compiled decoding step, compared with the eager one."""

import json
import random

import pytest
import torch
from support import build_tiny_model, compute_relative_error, generate_story, run_script

import minillama
from minillama.device import Cpu
from minillama.formats.model_directory import save_model
from minillama.kernels.compilation import JitDecodeStep
from minillama.modeling import KVCache
from minillama.tokenizer import Tokenizer


@pytest.fixture
def model_directory(tmp_path, monkeypatch, num_kv_heads):
    """No size of this model is a multiple of a SIMD vector."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shape = {"vocab_size": 301, "hidden_dim": 60, "num_heads": 6, "ffn_dim": 90, "max_seq_len": 24}
    model = build_tiny_model(**shape, num_kv_heads=num_kv_heads)
    (tmp_path / "model").mkdir()
    save_model(tmp_path / "model", model, Tokenizer.train([generate_story(0)], 300), {})
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("dtype", "num_kv_heads", "tolerance"),
    [
        pytest.param("int8", 2, 1e-4, marks=pytest.mark.slow),
        pytest.param("fp32", 6, 1e-4, marks=pytest.mark.slow),
        pytest.param("fp16", 1, 0.02, marks=pytest.mark.exhaustive),
        pytest.param("bf16", 3, 0.15, marks=pytest.mark.exhaustive),
    ],
)
def test_compiled_step_matches_eager_and_is_cached(model_directory, dtype, tolerance, monkeypatch):
    loaded = minillama.load(model_directory, device="cpu", dtype=dtype, compile=True)
    model, step, rng = loaded.model, loaded.compiled_step, random.Random(0)
    assert step.matches_model(model)
    for prompt, capacity in [([], 1), ([], 24), ([5], 2), ([7, 8, 9], 11)]:
        caches = KVCache(capacity), KVCache(capacity)
        with torch.no_grad():
            for cache in caches if prompt else ():
                model(torch.tensor([prompt]), cache=cache)
            while caches[0].length < capacity:
                ids = torch.tensor([[rng.randrange(300)]])
                expected = model(ids, cache=caches[1]).float()
                assert compute_relative_error(step(ids, caches[0]), expected) < tolerance

    options = ["--model", model_directory, "--dtype", dtype, "--seed", 1, "--device", "cpu"]
    process = run_script("generate.py", "The", "--compile", *options)  # slides past the context
    assert "compil" not in process.stderr
    assert process.stdout.splitlines() == f"The{loaded.generate('The', seed=1)}\n".splitlines()

    def has_cached_step():
        options = {"device": "cpu", "dtype": dtype, "compile": "cached"}
        return minillama.load(model_directory, **options).compiled_step is not None

    assert has_cached_step() == (dtype == "fp32")
    with monkeypatch.context() as patch:  # as if modeling.py had been edited since its import
        patch.setattr("minillama.kernels.compilation.IMPORT_TIME", 0.0)
        assert not has_cached_step()
    step._package.write_bytes(b"damaged")
    assert not has_cached_step()

    for name, value in [("forward", torch.neg), ("eps", 1.0)]:
        with monkeypatch.context() as patch:
            patch.setitem(vars(model.model.norm), name, value)
            assert not step.matches_model(model)

    hook = model.model.norm.register_forward_hook(lambda *_: None)
    assert not step.matches_model(model)
    hook.remove()
    assert step.matches_model(model)
    assert not step.matches_model(model.double())


@pytest.mark.slow
@pytest.mark.parametrize("num_kv_heads", [2])
def test_fixed_shape_step_compiles_once_and_matches_eager(model_directory, monkeypatch):
    """This is CUDA's compiled step, run on the CPU without a graph."""
    eager = minillama.load(model_directory, device="cpu", dtype="int8")
    monkeypatch.setattr(Cpu, "compiled_decode_step", JitDecodeStep)
    compiled = minillama.load(model_directory, device="cpu", dtype="int8", compile=True)
    compiled.device.captures_graphs = True
    assert compiled.compiled_step.matches_model(compiled.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (5, 40):
            options = {"seed": 0, "max_new_tokens": count}
            assert compiled.generate("The fox", **options) == eager.generate("The fox", **options)


@pytest.mark.slow
@pytest.mark.parametrize("num_kv_heads", [2])
def test_missing_compiler_falls_back_to_eager(model_directory, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    options = ["--model", model_directory, "--compile", "--seed", 1, "--device", "cpu"]
    process = run_script("generate.py", *options, "--prompts", "-", input="The\n")
    assert "C++ compiler" in process.stderr
    expected = minillama.load(model_directory, device="cpu").generate("The", seed=1)
    assert json.loads(process.stdout)["text"] == expected


@pytest.mark.parametrize("num_kv_heads", [2])
def test_cached_mode_never_compiles(model_directory, tmp_path, monkeypatch):
    assert minillama.load(model_directory, device="cpu", compile="cached").compiled_step is None
    assert not (tmp_path / "cache").exists()
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)  # as with no home directory
    assert minillama.load(model_directory, device="cpu", compile="cached").compiled_step is None

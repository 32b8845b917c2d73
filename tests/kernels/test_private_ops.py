import re

import pytest
import torch
from support import ROOT, load_final_weights
from torch.testing import assert_close

import minillama
from minillama.evaluation.evaluate import evaluate
from minillama.kernels import private_ops


@pytest.fixture
def remove_private_ops(monkeypatch):
    """torch's own optimizers need these functions, so they are hidden from minillama alone."""

    def clear_caches():
        private_ops.find_private.cache_clear()
        private_ops.cpu_has_native_bf16.cache_clear()

    def remove():
        monkeypatch.setattr(private_ops, "torch", type("PublicTorch", (), {"cpu": public_cpu}))
        clear_caches()

    public_cpu = type("PublicCpu", (), {k: v for k, v in vars(torch.cpu).items() if k[0] != "_"})
    yield remove
    clear_caches()


def test_private_torch_names_occur_only_in_kernels():
    pattern = r"torch(?:\.\w+)*\._(?!_)\w+|torch\.ops\b"
    matches = {
        (path.relative_to(ROOT).as_posix(), name)
        for path in (ROOT / "minillama").rglob("*.py")
        for name in re.findall(pattern, path.read_text("utf-8"))
    }
    assert matches == {("minillama/kernels/compilation.py", "torch._inductor")}  # AOTInductor


def test_training_and_inference_work_without_private_ops(config, remove_private_ops, capsys):
    config["model"] |= {"hidden_dim": 128, "ffn_dim": 256}  # large enough for oneDNN
    config["train"] |= {"optimizer": "muon", "steps": 5}

    def run_commands(name):
        run = minillama.train(config, [f"run.dir={config['run']['dir']}-{name}"]).run_dir
        losses = [evaluate(run, dtype=d, memorisation=False)["loss"] for d in ("fp32", "int8")]
        models = [minillama.load(run, device="cpu", dtype=d) for d in ("fp32", "int8")]
        with torch.no_grad():
            logits = [loaded.model(torch.tensor([[5]])) for loaded in models]
        return run, load_final_weights(run), losses, logits

    _, *expected = run_commands("private")
    has_bf16 = private_ops.cpu_has_native_bf16()
    remove_private_ops()
    assert private_ops.find_private("_foreach_mul_") is None
    assert private_ops.cpu_has_native_bf16() == (
        has_bf16 and hasattr(torch.cpu, "get_capabilities")
    )
    run, weights, losses, logits = run_commands("public")
    assert_close([weights, losses], expected[:2], rtol=1e-4, atol=1e-5)
    assert_close(logits, expected[2], rtol=0, atol=0.02)
    loaded = minillama.load(run, device="cpu", compile=True)
    assert "eager mode" in capsys.readouterr().err
    assert loaded.generate("The", seed=0) == minillama.load(run, device="cpu").generate(
        "The", seed=0
    )

"""Keyword arguments that a user adds to TextGenerationModel.__init__ are [model] keys."""

import inspect
import json
import math
import shutil
from pathlib import Path
from typing import Literal

import pytest
import torch
from support import train_until

import minillama
from minillama import UserError
from minillama.config_loading import load_config
from minillama.formats.model_config import read_model_config
from minillama.modeling import TextGenerationModel

MINIMAL = {"sources": {"books": {"files": "a.txt"}}}


def declare_arguments(
    *,
    window: int = 0,
    logit_cap: float = math.inf,
    sink_count: "int | None" = None,
    activation: str = "silu",
    norm: Literal["pre", "post"] = "pre",
    global_layers: list[int] | None = None,
    scales: tuple[float, float] = (1.0, 2.0),
    mistyped: int = 0.5,
    untyped=3,
): ...


@pytest.fixture
def patch_constructor(monkeypatch):
    """Return a function that adds the arguments of its stub to the constructor."""
    original_init = TextGenerationModel.__init__

    def add_arguments(stub):
        added = inspect.signature(stub, eval_str=True).parameters

        def init(self, **arguments):
            values = {name: arguments.pop(name, added[name].default) for name in added}
            original_init(self, **arguments)
            self.config |= values

        parameters = [*inspect.signature(original_init).parameters.values(), *added.values()]
        init.__signature__ = inspect.Signature(parameters)
        monkeypatch.setattr(TextGenerationModel, "__init__", init)

    add_arguments(declare_arguments)
    return add_arguments


def read_saved_arguments(run):
    return json.loads((Path(run) / "model" / "config.json").read_text())["model_config"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("window", "64", 64),
        ("logit_cap", "30", 30.0),
        ("sink_count", "4", 4),
        ("activation", "1e3", "1e3"),
        ("norm", "post", "post"),
        ("global_layers", "[0, 2]", [0, 2]),
        ("scales", "[0.5, 1.5]", [0.5, 1.5]),
        ("untyped", "{ a = 1 }", {"a": 1}),
    ],
)
def test_added_argument_is_parsed_by_its_annotation(patch_constructor, name, text, expected):
    value = load_config(MINIMAL, [f"model.{name}={text}"]).model.added_arguments[name]
    assert (value, type(value)) == (expected, type(expected))


def test_added_argument_errors_are_reported_with_all_others(patch_constructor):
    errors = {
        "model.windw=1": "model.windw: unknown key; did you mean model.window?",
        "model.vocab_size=300": "did you mean tokenizer.vocab_size?",
        "model.window=true": "model.window: should be of type int, not True",
        "model.sink_count=1.5": "model.sink_count: should be of type int | None, not 1.5",
        'model.global_layers=["a"]': "model.global_layers: should be of type list[int] | None",
        "model.norm=middle": "'post'], not 'middle'",
        "train.lr=-1": "train.lr: should be greater than 0",
    }
    with pytest.raises(UserError) as raised:
        load_config(MINIMAL, list(errors))
    for message in errors.values():
        assert message in str(raised.value)


def test_argument_that_toml_cannot_express_is_refused(patch_constructor):
    def stub(*, norm: torch.nn.Module = None): ...

    patch_constructor(stub)
    with pytest.raises(UserError, match=r"model\.norm: should be of type .*Module"):
        load_config(MINIMAL, ["model.norm=layer"])


def test_argument_without_default_is_required(patch_constructor, config):
    patch_constructor(lambda *, window: None)
    with pytest.raises(UserError, match=r"model\.window: required"):
        minillama.train(config)


def test_run_records_added_arguments_and_their_defaults(patch_constructor, config):
    run = Path(config["run"]["dir"])
    train_until(2, config, "model.window=8")
    with pytest.raises(UserError, match=r"model\.untyped was 3, and is now 4"):
        minillama.train(config, ["model.untyped=4"])
    train_until(3, run / "config.toml")

    patch_constructor(lambda *, window=0: None)
    with pytest.raises(UserError, match=r"model\.logit_cap, which TextGenerationModel does not"):
        minillama.train(config)

    names = inspect.signature(declare_arguments).parameters

    def with_new_defaults(): ...

    with_new_defaults.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=9)
        for name in [*names, "new"]
    )
    patch_constructor(with_new_defaults)
    minillama.train(config)
    expected = {"window": 8, "logit_cap": math.inf, "sink_count": None, "untyped": 3, "new": 9}
    assert read_saved_arguments(run).items() >= expected.items()


def test_init_inherits_added_arguments_unless_overridden(patch_constructor, config):
    base = minillama.train(config, ["train.steps=1", "model.window=8", "model.untyped=4"]).run_dir
    config["model"] = {"init": str(base), "window": 16}
    tuned = minillama.train(config, ["train.steps=1", f"run.dir={base}-tuned"]).run_dir
    assert read_saved_arguments(tuned) == read_saved_arguments(base) | {"window": 16}


def test_read_model_config_accepts_edited_architecture(patch_constructor, trained_run, tmp_path):
    directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    shape = read_model_config(directory)
    arguments = shape | {"dropout": 0.1, "window": 8, "sink_count": None, "unsupported": 1}
    path = directory / "config.json"
    path.write_text(json.dumps({"model_type": "minillama", "model_config": arguments}))
    assert read_model_config(directory) == shape | {"window": 8, "sink_count": None}
    path.write_text(json.dumps({"model_type": "minillama"}))
    with pytest.raises(UserError, match="does not specify the model's shape"):
        read_model_config(directory)

"""Read a run's settings from TOML and KEY=VALUE overrides, validate them, and format errors."""

import difflib
import inspect
import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any, Self, get_args, get_origin

import tomli_w
from pydantic import ConfigDict, NonNegativeInt, TypeAdapter, ValidationError

from minillama.config import (
    LENGTH_KEYS,
    Config,
    ModelConfig,
    RunConfig,
    SourceConfig,
    Table,
    get_added_arguments,
)
from minillama.data.file_types import CODE_SUFFIXES, FORMAT_BY_SUFFIX, PROSE_SUFFIXES, get_suffix
from minillama.errors import UserError
from minillama.formats.migrations import rename_keys
from minillama.formats.run_files import RECORD_FILE
from minillama.formats.run_paths import find_working_directory, rebase_locations
from minillama.output_files import open_output
from minillama.text_paths import build_text_settings

type PathName = str | os.PathLike[str]
type ConfigSource = Config | Mapping[str, Any] | PathName | Sequence[PathName]  # the last: of text
type Overrides = Sequence[str] | Mapping[str, Any]  # KEY=VALUE texts, or values by dotted key
type Settings = dict[str, Any]  # nested tables of the explicit values, not yet validated

_KEYS_REPLACED_BY = {"dataset": ["files"], "files": ["dataset", "subset", "split"]}  # in overrides


class _PythonDataset:
    """A Python object given as sources.NAME.dataset. It is read once, and never copied."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._file_settings: Settings = {}

    def __deepcopy__(self, _: object) -> Self:
        return self

    def store(self, name: str, config: Config) -> Settings:
        from minillama.data.iterables import store_dataset  # it imports the whole data pipeline

        self._file_settings = self._file_settings or store_dataset(self._value, name, config)
        return self._file_settings


def _wrap_datasets(value: Any, key: list[str]) -> Any:
    """Wrap each Python dataset in `value`, which is the setting or the table at `key`."""
    is_dataset_dict = isinstance(value, Mapping) and type(value).__module__.startswith("datasets.")
    is_table = isinstance(value, Mapping) and not is_dataset_dict
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | bytes | Table)
    match key:
        case [] | ["sources"] | ["sources", _] if is_table:
            return {name: _wrap_datasets(item, [*key, name]) for name, item in value.items()}
        case ["sources", _] if is_iterable:
            return {"dataset": _PythonDataset(value)}
        case ["sources", _, "dataset"] if is_iterable:
            return _PythonDataset(value)
        case ["sources", _, "files" | "validation_files" | "test_files"] if is_iterable and (
            isinstance(value, Iterator) or type(value).__module__.startswith("datasets.")
        ):
            raise UserError(f"{'.'.join(key)} takes a list of paths. For records, set dataset.")
    return value


def _iterate_sources(settings: Settings) -> Iterable[tuple[str, Any]]:
    return sources.items() if isinstance(sources := settings.get("sources"), dict) else ()


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Take the defaults, then a config or the paths of text, then the overrides."""
    settings, datasets = read_settings(source, overrides), {}
    for name, table in _iterate_sources(settings):
        if isinstance(table, dict) and isinstance(table.get("dataset"), _PythonDataset):
            datasets[name], table["dataset"] = table["dataset"], "(a Python object)"
    config = _validate_settings(settings)  # before an iterator is consumed
    for name, dataset in datasets.items():
        settings["sources"][name] |= dataset.store(name, config)
    return _validate_settings(settings) if datasets else config


def _validate_settings(settings: Settings) -> Config:
    model = settings.get("model")
    errors = list(_validate_added_arguments(model)) if isinstance(model, dict) else []
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        problems = [p for p in error.errors() if p["type"] != "default_factory_not_called"]
        errors += map(_format_problem, problems)
    if errors:
        raise UserError("\n  ".join(["the config is invalid:", *errors]))
    return config


def read_settings(source: ConfigSource, overrides: Overrides = ()) -> Settings:
    """Return the explicit settings. A renamed key is also accepted under its former name."""
    if isinstance(source, Config):
        settings = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        settings = deepcopy(_wrap_datasets(dict(source), []))
    elif not isinstance(source, str | os.PathLike):
        settings = build_text_settings(source)
    else:
        settings = _read_toml(_find_config_file(Path(source).expanduser()))
    rename_keys({"config": settings})
    apply_overrides(settings, overrides)
    for name, table in _iterate_sources(settings):  # a list from TOML is paths, and not records
        if isinstance(table.get("dataset") if isinstance(table, dict) else table, list):
            raise UserError(f"sources.{name}: a list of paths belongs in sources.{name}.files")
    return settings


def apply_overrides(settings: Settings, overrides: Overrides) -> None:
    if isinstance(overrides, Mapping):
        entries = _flatten_overrides(overrides, [])
    else:
        entries = map(_parse_override, [overrides] if isinstance(overrides, str) else overrides)
    for key, value in entries:
        _set_value(settings, key, value)
        rename_keys({"config": settings})


def list_if_text_path(source: ConfigSource) -> ConfigSource:
    """In Python, one path may name either a config or text. Return the latter as a list."""
    if not isinstance(source, str | os.PathLike) or str(source) in list_shipped_configs():
        return source
    path, suffixes = Path(source).expanduser(), {*FORMAT_BY_SUFFIX, *PROSE_SUFFIXES, *CODE_SUFFIXES}
    if path.is_dir():
        return source if (path / RECORD_FILE).exists() else [source]
    return [source] if get_suffix(path.name) in suffixes - {""} or "*" in path.name else source


def load_run_config(settings: Settings) -> RunConfig:
    """Validate [run] alone: the other tables may depend on values recorded in run.dir."""
    with suppress(ValidationError):
        return RunConfig.model_validate(settings.get("run", {}))
    return load_config(settings).run  # raises, listing every error


def add_argument_defaults(config: Config) -> Config:
    """Set each omitted argument that an edit has added to the model, so that a run records it."""
    arguments = _get_argument_defaults() | config.model.added_arguments
    return config.model_copy(update={"model": config.model.model_copy(update=arguments)})


def _get_argument_defaults() -> Settings:
    """Return the added arguments' defaults as JSON values, except any that TOML cannot store."""
    defaults = {}
    for name, argument in get_added_arguments().items():
        with suppress(TypeError):
            if argument.default is not None:
                tomli_w.dumps({name: argument.default})
            defaults[name] = json.loads(json.dumps(argument.default))
    return defaults


def _validate_added_arguments(model: Settings) -> Iterator[str]:
    """Yield an error for each extra [model] key that the constructor's signature rejects."""
    for name in [name for name in model if name not in ModelConfig.model_fields]:
        if (argument := get_added_arguments().get(name)) is None:
            yield _format_unknown_key("model", name)
            continue
        # The value is stored as JSON, so it is validated as JSON: a list is a valid tuple.
        text = json.dumps(model[name], default=str)
        model[name] = json.loads(text)
        is_default = text == json.dumps(argument.default, default=str)  # as in `x: int = None`
        if is_default or argument.annotation is argument.empty:
            continue
        adapter = TypeAdapter(argument.annotation, config=ConfigDict(arbitrary_types_allowed=True))
        try:
            if isinstance(value := adapter.validate_json(text, strict=True), float):
                model[name] = value
        except ValidationError:
            expected = inspect.formatannotation(argument.annotation)
            yield f"model.{name}: should be of type {expected}, not {model[name]!r}"


def list_shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    # An installed package contains the configs; a clone has them in the repository root.
    directory = (
        package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    )
    return {file.stem: file for file in sorted(directory.glob("*.toml"))}


def summarise_shipped_configs() -> dict[str, str]:
    """Return the first sentence of the comment that each shipped config begins with."""
    summaries = {}
    for name, path in list_shipped_configs().items():
        lines = takewhile(lambda line: line.startswith("#"), path.read_text("utf-8").split("\n"))
        comment = " ".join(line.lstrip("# ") for line in lines)
        summaries[name] = comment.partition(". ")[0].removesuffix(".")
    return summaries


def copy_shipped_config(name: str, target: Path, overwrite: bool = False) -> Path:
    shipped = list_shipped_configs()
    if name not in shipped:
        raise UserError(f"there is no config {name}. The shipped configs are: {', '.join(shipped)}")
    target = target / f"{name}.toml" if target.is_dir() else target
    with open_output(target, overwrite) as file:
        file.write(shipped[name].read_bytes())
    return target


def _find_config_file(path: Path) -> Path:
    if path.is_file():
        return path
    if (path / RECORD_FILE).is_file() and str(path) not in list_shipped_configs():
        return path / "config.toml"
    shipped = list_shipped_configs()
    if str(path) not in shipped:
        raise UserError(f"no config file at {path}. The shipped configs are: {', '.join(shipped)}")
    return shipped[str(path)]


def _read_toml(path: Path) -> Settings:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        is_escape_error = "scape" in str(error) or "hex value" in str(error)
        hint = ". Put a Windows path in 'single quotes'" if is_escape_error else ""
        raise UserError(f"{path} is not valid TOML: {error}{hint}") from None
    except RecursionError:
        raise UserError(f"{path} is not a valid config: it is nested too deeply") from None
    if not isinstance(run := settings.setdefault("run", {}), dict):
        return settings
    if path.name == "config.toml" and (path.with_name(RECORD_FILE)).exists():
        return _relocate_run_config(settings, path.parent)
    run.setdefault("dir", f"runs/{path.stem}")
    return settings


def _relocate_run_config(settings: Settings, directory: Path) -> Settings:
    """A run's own config resumes its directory, wherever that and the working directory now are."""
    run = settings["run"]
    try:
        record = json.loads((directory / RECORD_FILE).read_bytes())
        is_edited = run.get("dir") not in (None, record["config"]["run"]["dir"])
        origin = find_working_directory(directory, record)
    except (ValueError, LookupError, TypeError, RecursionError):  # a checkpoint may still resume it
        is_edited, origin = False, Path.cwd().resolve()
    if not is_edited:
        run["dir"] = str(directory)
    return rebase_locations(settings, origin)


def _set_value(settings: Settings, key: Sequence[str], value: Any) -> None:
    *tables, name = key
    for table in tables:
        settings = settings.setdefault(table, {})
        if not isinstance(settings, dict):
            raise UserError(f"cannot set {'.'.join(key)}: {table} is a value, not a table")
    if tables == ["train"] and name in LENGTH_KEYS:
        for length_key in (*LENGTH_KEYS, "timing"):
            settings.pop(length_key, None)
    if tables[:-1] == ["sources"] and name in _KEYS_REPLACED_BY and value:
        for replaced_key in _KEYS_REPLACED_BY[name]:
            settings.pop(replaced_key, None)
    settings[name] = value


def _flatten_overrides(
    overrides: Mapping[str, Any], prefix: list[str]
) -> Iterator[tuple[list[str], Any]]:
    for name, value in overrides.items():
        key = [*prefix, *str(name).split(".")]
        value = _wrap_datasets(value, key)
        is_table = key == ["sources"] or Table in getattr(get_field_type(key), "__mro__", ())
        if is_table and isinstance(value, Mapping):
            yield from _flatten_overrides(value, key)
        elif isinstance(value, _PythonDataset):
            yield key, value
        else:  # a tuple, a path or a numpy number becomes the plain value that TOML would give
            text = json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)())
            yield key, json.loads(text)


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override!r} is not KEY=VALUE, such as train.lr=3e-4")
    parts = key.strip().split(".")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            raise UserError(f"""{override}: write a list as '{key}=["a", "b"]'""") from None
        value = text
    except RecursionError:
        raise UserError(f"the value of {key} is nested too deeply") from None
    is_string = _is_string_type(get_field_type(parts))
    # run.dir=1e-3 is a path, although it parses as a number.
    return parts, text if is_string and not isinstance(value, str | list | dict) else value


def _is_string_type(annotation: Any) -> bool:
    """Return whether a type is str or a list of str, optional or not."""
    type_args = get_args(annotation)
    if any(number in type_args for number in (NonNegativeInt, int, float)):  # as for a column index
        return False
    return annotation is str or (
        get_origin(annotation) is not dict and any(map(_is_string_type, type_args))
    )


def get_field_type(key: Sequence[Any]) -> Any:
    """Return the schema's type for a dotted key, or None if there is no such key."""
    annotation: Any = Config
    for part in key:
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif part in getattr(annotation, "model_fields", ()):
            annotation = annotation.model_fields[part].annotation
        elif annotation is ModelConfig and part in get_added_arguments():
            annotation = get_added_arguments()[part].annotation
        else:
            return None
    return annotation


def _format_problem(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return _format_unknown_key(*problem["loc"])
    if key == "sources" and problem["type"] in ("missing", "too_short"):
        return 'sources: at least one is required, as in [sources.books] files = ["books/*.txt"]'
    if problem["type"] == "missing":
        return f"{key}: required"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "model_type":
        example = next(iter(get_field_type(problem["loc"]).model_fields))
        return f"{key}: must be a table, with keys such as {key}.{example}"
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


def _format_unknown_key(*parts: str) -> str:
    *tables, name = parts
    added = get_added_arguments() if tables == ["model"] else {}
    siblings = {
        key: ".".join([*tables, key]) for key in [*get_field_type(tables).model_fields, *added]
    }
    other_keys = {
        key: f"{table}.{key}"
        for table in Config.model_fields
        for key in getattr(get_field_type([table]), "model_fields", ())
    } | {key: f"sources.NAME.{key}" for key in SourceConfig.model_fields}
    keys = other_keys | siblings
    matches = difflib.get_close_matches(name.lower(), keys, n=1)
    suggestion = keys[matches[0]] if matches else f"one of {', '.join(siblings)}"
    hint = " To add a key, add the argument to TextGenerationModel in modeling.py."
    return (
        f"{'.'.join(parts)}: unknown key; did you mean {suggestion}?{hint * (tables == ['model'])}"
    )

"""Reads settings from the file, then the environment, then flags; each overrides the one before."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from map_server.extension import Extension
from map_server.problems import SetupError
from map_server.settings import Settings

CONFIG_FILE = "mapnode.toml"
_ENV_PREFIX = "MAPNODE_"
_ENV_NOT_SETTINGS = ("MAPNODE_DATA", "MAPNODE_CONFIG")
_PATH_SETTINGS = ("tls_cert", "tls_key")


def settings_type(extensions: Iterable[Extension]) -> type[Settings]:
    """`Settings`, with a section for each extension that has one."""
    sections = [(e.name, e.settings, msgspec.field(default_factory=e.settings)) for e in extensions if e.settings]
    extended: Any = msgspec.defstruct("Settings", sections, bases=(Settings,), kw_only=True)
    return extended  # type: ignore[no-any-return]


def load_settings(
    extensions: Iterable[Extension], file: Path | None, environment: Mapping[str, str], flags: Mapping[str, Any]
) -> Settings:
    """Raises SetupError, naming the source and the key, if any setting is unknown or wrong."""
    kind = settings_type(extensions)
    layers = {
        str(file): _read_file(file) if file else {},
        "the environment": _read_environment(environment, kind),
        "the command line": dict(flags),
    }
    merged: dict[str, Any] = {}
    for source, layer in layers.items():
        _refuse_unknown_keys(layer, inspect.type_info(kind), source, "")
        merged = _overlay(merged, layer)
        try:
            settings = msgspec.convert(merged, kind, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"wrong setting in {source}: {str(error).replace('`$.', '`')}") from None
    return settings


def each_setting(kind: inspect.Type, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], inspect.Field]]:
    """Each setting with its path, sections opened up."""
    assert isinstance(kind, inspect.StructType)
    for field in kind.fields:
        if isinstance(field.type, inspect.StructType):
            yield from each_setting(field.type, (*path, field.encode_name))
        else:
            yield (*path, field.encode_name), field


def _read_file(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file} is not valid TOML: {error}") from None
    for key in _PATH_SETTINGS:
        if isinstance(values.get(key), str):
            values[key] = str(file.parent / Path(values[key]).expanduser())
    return values


def _read_environment(environment: Mapping[str, str], kind: type[Settings]) -> dict[str, Any]:
    known = {_ENV_PREFIX + "_".join(path).upper(): (path, f) for path, f in each_setting(inspect.type_info(kind))}
    values: dict[str, Any] = {}
    for name, text in environment.items():
        if not name.startswith(_ENV_PREFIX) or name in _ENV_NOT_SETTINGS or name.startswith("MAPNODE_TEST_"):
            continue
        if name not in known:
            raise SetupError(f"unknown setting {name} in the environment; {_nearest(name, known)}")
        (*sections, key), field = known[name]
        section = values
        for step in sections:
            section = section.setdefault(step, {})
        is_list = any(isinstance(form, inspect.ListType) for form in _forms(field.type))
        if text:
            section[key] = [part.strip() for part in text.split(",")] if is_list else text
    return values


def _forms(kind: inspect.Type) -> Iterator[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        yield from _forms(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _forms(member)
    else:
        yield kind


def _refuse_unknown_keys(value: object, kind: inspect.Type, source: str, path: str) -> None:
    for form in _forms(kind):
        if isinstance(form, inspect.ListType) and isinstance(value, list):
            for item in value:
                _refuse_unknown_keys(item, form.item_type, source, path)
        elif isinstance(form, inspect.DictType) and isinstance(value, dict):
            for key, item in value.items():
                _refuse_unknown_keys(item, form.value_type, source, f"{path}{key}.")
        elif isinstance(form, inspect.StructType) and isinstance(value, dict):
            fields = {field.encode_name: field.type for field in form.fields}
            for key, item in value.items():
                if key not in fields:
                    known = [path + ".".join(steps) for steps, _ in each_setting(form)] + [path + f for f in fields]
                    raise SetupError(f"unknown setting {path}{key} in {source}; {_nearest(path + key, known)}")
                _refuse_unknown_keys(item, fields[key], source, f"{path}{key}.")


def _nearest(name: str, known: Iterable[str]) -> str:
    return f"the nearest known one is {difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]}"


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = dict(below)
    for key, value in above.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _overlay(merged[key], value) if both_sections else value
    return merged

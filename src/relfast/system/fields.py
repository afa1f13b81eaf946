"""Dataclass fields that know their own help and limits. Flags and checks are derived from them."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args, get_origin

from relfast.system.errors import UserError, unknown
from relfast.system.size import Size

Switch = Literal["off", "on"]


def setting[T](default: T, help: str | None, low: float | None = None, high: float | None = None) -> T:
    """A field with inclusive limits. One without help is worked out, and has no flag."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    return get_args(field.type) if get_origin(field.type) is Literal else ()


def value_type(field: dataclasses.Field[Any]) -> Any:
    """The type of a field's value when it is not None."""
    return str if choices(field) else (get_args(field.type) or [field.type])[0]


def check_value(field: dataclasses.Field[Any], value: Any) -> None:
    if value is None and type(None) in get_args(field.type):
        return
    kind, name = value_type(field), flag(field.name)
    if isinstance(value, bool) or not isinstance(value, int | float if kind is float else kind):
        wanted = " or ".join(choices(field)) or {int: "a whole number", float: "a number"}.get(kind, "text")
        raise UserError(f"{name} must be {wanted}, not {value!r}")
    if choices(field) and value not in choices(field):
        raise unknown(name, str(value), choices(field))
    low, high = field.metadata["low"], field.metadata["high"]
    if kind is float and not abs(value) <= sys.float_info.max:
        raise UserError(f"{name} must be a finite number, not {value}")
    if low is not None and value < low:
        raise UserError(f"{name} must be at least {low}, not {value}")
    if high is not None and value > high:
        raise UserError(f"{name} must be at most {high}, not {value}")


@dataclasses.dataclass(frozen=True)
class Group:
    """Some settings that belong together. Its docstring is their heading in --help."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(field, getattr(self, field.name))


def groups(cls: type) -> list[Any]:
    """Those that a class of settings is composed of."""
    return [base for base in cls.__mro__ if Group in base.__bases__]


def part[T](settings: Any, cls: type[T]) -> T:
    """The settings that one of the groups holds."""
    return cls(**{name: getattr(settings, name) for name in names(cls)})


def names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def differences(given: Mapping[str, Any], old: Any, among: Collection[str]) -> str:
    """In words, the given values that contradict these old settings. It is empty if none does."""
    return " and ".join(
        f"{flag(name)} {getattr(old, name)}, not {value}"
        for name, value in given.items()
        if name in among and value not in ("auto", getattr(old, name))
    )


def to_json(settings: Any, cls: Any = None) -> dict[str, Any]:
    """The settings as plain values, or only those that `cls` declares."""
    values = {name: getattr(settings, name) for name in names(cls or settings)}
    return {name: str(value) if isinstance(value, Size) else value for name, value in values.items()}


def from_json[T](cls: type[T], values: Mapping[str, Any]) -> T:
    return cls(**{**values, "size": Size.parse(str(values["size"]))})

"""Command-line flags, derived from the dataclasses of config.py."""

import argparse
import dataclasses
import difflib
import math
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from errors import Refusal

Config = TypeVar("Config")
Typed = dict[str, Any]  # the flags that the user typed, by the name of their setting


def flag(default: Any, help: str, least: float = 0, most: float = math.inf) -> Any:
    """Declares a setting. `least` and `most` bound a number."""
    return dataclasses.field(default=default, metadata={"help": help, "range": (least, most)})


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see --help")


def bounded(kind: type, least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most or math.isinf(value):
            limits = f"at least {least}" if math.isinf(most) else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number


def parse(description: str | None, *configs: type) -> Typed:
    """One flag for each field of each config. Configs that share a field's name share its flag."""
    parser = Parser(
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    known: list[str] = []
    for config in configs:
        group = parser.add_argument_group((config.__doc__ or "").splitlines()[0])
        for field in dataclasses.fields(config):
            name, kind = "--" + field.name.replace("_", "-"), field.type
            if name in known:
                continue
            if type(None) in typing.get_args(kind):
                kind = typing.get_args(kind)[0]
            options: dict[str, Any] = {"type": kind, "metavar": field.name.split("_")[-1].upper()}
            if typing.get_origin(kind) is tuple:
                kind = typing.get_args(kind)[0]
                options |= {"action": "append", "type": kind}
            if kind is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif kind in (int, float):
                options["type"] = bounded(kind, *field.metadata["range"])
            elif typing.get_origin(kind) is Literal:
                choices = typing.get_args(kind)
                options |= {"choices": choices, "type": type(choices[0]), "metavar": None}
            shown = "" if field.default in (None, ()) else f" [{field.default}]"
            action = group.add_argument(name, help=field.metadata["help"] + shown, **options)
            known += action.option_strings
    typed, unknown = parser.parse_known_args()
    if unknown:
        close = difflib.get_close_matches(unknown[0].split("=")[0], known, n=1)
        raise Refusal(
            f"unknown flag {unknown[0]}; "
            + (f"did you mean {close[0]}?" if close else "see --help")
        )
    return vars(typed)


def override(config: Config, *layers: Typed) -> Config:
    """`config` with the settings that it knows taken from each layer in turn."""
    merged = {
        name: value for layer in layers for name, value in layer.items() if name in vars(config)
    }
    return type(config)(**vars(config) | merged)


def refuse_changes(path: Path, held: Any, typed: Typed, names: Iterable[str]) -> None:
    """held: a checkpoint's settings. names: those of them that a trained model cannot change."""
    for name in names:
        if name in typed and typed[name] != getattr(held, name):
            raise Refusal(
                f"{path} was trained with {name} {getattr(held, name)}; leave that flag out"
            )

"""Command-line flags, derived from the frozen dataclasses that hold the settings.

A field declared with `flag` has one, and any other field is set in code or by a preset. A run takes
each dataclass's defaults, then its preset, then the flags that were typed: see `override`.
"""

import argparse
import dataclasses
import difflib
import math
import os
import re
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from common.errors import UserError

Config = TypeVar("Config")
Overrides = dict[str, Any]  # values by the name of their setting: a preset, or the typed flags


def flag(default: Any, help: str, least: float = 0, most: float = math.inf) -> Any:
    """Declares a setting that has a flag. `least` and `most` bound a number."""
    return dataclasses.field(default=default, metadata={"help": help, "range": (least, most)})


def override(config: Config, *layers: Overrides) -> Config:
    """A copy of `config`, with the settings that it has taken from each layer in turn."""
    values = dict(vars(config))
    for layer in layers:
        values |= {name: value for name, value in layer.items() if name in values}
    return type(config)(**values)


def spelling(setting: str) -> str:
    return "--" + setting.replace("_", "-")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def arguments() -> list[str]:
    """The command line, with the values mended that a shell has split or argparse would misread."""
    words: list[str] = []
    for word in sys.argv[1:]:
        last = words[-1] if words else ""
        if re.fullmatch(r"--[^=]+", last) and re.match(r"-\.?\d", word):  # --box -5,0,9,9
            words[-1] += f"={word}"
        elif re.search(r"\d,$", last) and re.match(r"-?\.?\d", word):  # --point 260, 135
            words[-1] += word
        else:
            words.append(word)
    return words


def peek(setting: str, default: str) -> list[str]:
    """The values typed for one flag, unchecked, where it decides which other flags there are."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument(spelling(setting), action="append", dest="values")
    return parser.parse_known_args(arguments())[0].values or [default]


def parse(
    description: str | None,
    *configs: type,
    without: Sequence[str] = (),
    foreign: Sequence[type] = (),
    method: str = "",
) -> Overrides:
    """The flags that were typed. Configs that share a field's name share its flag.

    without: settings that get no flag in this command.
    foreign: the configs of methods other than `method`, whose flags are refused by name.
    """
    parser, known = make_parser(description, configs, without)
    typed, unknown = parser.parse_known_args(arguments())
    if not unknown:
        check_typed_once(vars(typed))
        return vars(typed)
    if not re.match(r"-+[A-Za-z]", unknown[0]):
        raise UserError(
            f"{unknown[0]} belongs to no flag; join numbers with commas, as in 260,135, and put a "
            "path with spaces in quotes"
        )
    name = unknown[0].partition("=")[0]
    if name in make_parser(None, foreign, without)[1]:
        raise UserError(f"{name} is not a setting of {method}; leave it out, or check --method")
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"did you mean {close[0]}?" if close else "see --help"
    raise UserError(f"unknown flag {unknown[0]}; {advice}")


def check_typed_once(typed: Overrides) -> None:
    """argparse would keep the last value of a flag that takes one, and drop the others."""
    seen = set()
    for word in arguments():
        name = word.partition("=")[0]
        setting = name.removeprefix("--").replace("-", "_")
        if setting not in typed:
            setting = setting.removeprefix("no_")
        if name.startswith("--") and setting in typed and not isinstance(typed[setting], list):
            if setting in seen:
                raise UserError(f"{spelling(setting)} is given twice; give it once")
            seen.add(setting)


def make_parser(
    description: str | None, configs: Sequence[type], without: Sequence[str]
) -> tuple[Parser, list[str]]:
    """With every spelling that it accepts."""
    parser = Parser(
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    known: list[str] = []
    # A config that extends another is listed after it, under its own heading.
    lineage = [c for config in configs for c in reversed(config.__mro__[:-1])]
    for config in lineage:
        group = parser.add_argument_group((config.__doc__ or "").splitlines()[0])
        kinds = typing.get_type_hints(config)
        for setting in dataclasses.fields(config):
            name = spelling(setting.name)
            if setting.metadata and setting.name not in without and name not in known:
                action = group.add_argument(name, **options(setting, kinds[setting.name]))
                known += action.option_strings
    return parser, known


def options(setting: dataclasses.Field, kind: Any) -> dict[str, Any]:
    """What argparse needs to know of a field whose annotation is `kind`."""
    text = setting.metadata["help"]
    if setting.default not in (None, ()):
        text += f" [{setting.default}]"
    if type(None) in typing.get_args(kind):  # X | None
        kind = typing.get_args(kind)[0]
    if kind is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}

    result = {"help": text, "metavar": setting.name.split("_")[-1].upper()}
    if typing.get_origin(kind) is tuple:  # tuple[X, ...], a flag that may be repeated
        kind = typing.get_args(kind)[0]
        result["action"] = "append"
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        return result | {"choices": choices, "type": type(choices[0]), "metavar": None}
    if kind in (int, float):
        return result | {"type": bounded(kind, *setting.metadata["range"])}
    # A shell leaves the ~ of --out=~/results as it is.
    return result | {"type": lambda text: kind(os.path.expanduser(text))}


def bounded(kind: type, least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value <= most or math.isinf(value):
            limits = f"at least {least}" if math.isinf(most) else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    return number

"""The public names, options and commands that programs may rely on stay, and none is an accident.

They are listed in `stored/surface.txt`. A line there may gain options, but never go.
"""

import inspect
import json
import os

import click
from click.testing import CliRunner

from docs.make_api import FOR_TRAINERS, is_ours, members_of, public_names, signature_of
from gpuloader import Dataset, Ragged, _cli, formats, transforms
from gpuloader._base import settings
from tests.helpers import ROOT, write

PROTOCOLS = ["call", "contains", "enter", "exit", "getitem", "getitems", "iter", "len"]
# Keras's loader has these on only some backends: on torch it is an IterableDataset too.
KERAS_PROTOCOL_OF_ONE_BACKEND = "getitem"
KERAS_METHOD_OF_ONE_BACKEND = "as_tf_dataset"


def standard_base_of(cls):
    """Return the name of a class's nearest standard base, or None if that is just `object`."""
    for base in cls.__mro__:
        if base.__module__ in ("builtins", "collections.abc") and base is not object:
            return base.__name__
    return None


def class_lines(module, cls):
    """Yield a line for a class's standard base and protocols, and one for each of its members."""
    protocols = [name for name in PROTOCOLS if f"__{name}__" in dir(cls)]
    members = members_of(cls)
    if module == "gpuloader.keras":
        protocols = [name for name in protocols if name != KERAS_PROTOCOL_OF_ONE_BACKEND]
        members.pop(KERAS_METHOD_OF_ONE_BACKEND, None)
    base = standard_base_of(cls)
    traits = [base, *protocols] if base else protocols
    if traits:
        yield f"    is {', '.join(traits)}"
    for name, member in sorted(members.items()):
        yield f"    .{name}{signature_of(member)}"


def python_lines():
    """Yield the lines that describe each public name."""
    for module, name, value in public_names():
        yield f"{module}.{name}{signature_of(value)}"
        if isinstance(value, type):
            yield from class_lines(module, value)


def command_lines(command, path):
    """Yield a line for each parameter of a command, and the lines of its subcommands."""
    for parameter in command.params:
        line = " ".join([path, *parameter.opts, *parameter.secondary_opts])
        if choices := getattr(parameter.type, "choices", ()):
            line += f" {list(choices)}"
        if isinstance(parameter.default, int | str) and parameter.default:
            line += f" = {parameter.default}"
        yield line
    if isinstance(command, click.Group):
        for name, subcommand in sorted(command.commands.items()):
            yield f"{path} {name}"
            yield from command_lines(subcommand, f"{path} {name}")


def json_lines(folder):
    """Yield a line for the keys of each command's JSON."""
    path = str(write(folder / "a.parquet", {"x": [1, 2]}))
    cache = str(folder / "cache")
    arguments_by_command = {
        "inspect": [path],
        "profile": [path],
        "cache build": [path, "--to", cache],
        "cache describe": [cache],
    }
    for command, arguments in arguments_by_command.items():
        words = [*command.split(), *arguments, "--json"]
        result = CliRunner().invoke(_cli._commands, words, catch_exceptions=False)
        report = json.loads(result.stdout)
        keys = report[0] if isinstance(report, list) else report
        yield f"gpuloader {command} --json gives {', '.join(sorted(keys))}"


def test_the_surface_is_pinned(tmp_path):
    lines = [*python_lines(), *command_lines(_cli._commands, "gpuloader"), *json_lines(tmp_path)]
    lines += [f"{name} = {' | '.join(values)}" for name, values in settings.CHOICES.items()]
    (tmp_path / "surface.txt").write_text("".join(f"{line}\n" for line in lines))
    pinned = (ROOT / "tests" / "stored" / "surface.txt").read_text().splitlines()
    assert lines == pinned, f"if all is an addition, copy {tmp_path / 'surface.txt'}"


def only_public(names):
    return {name for name in names if not name.startswith("_")}


def test_no_attribute_of_an_object_is_public_by_accident(tmp_path):
    from gpuloader.torch import Loader

    (tmp_path / "a.csv").write_text("a\n1\n")
    data = Dataset({"x": [1]})
    instances = [
        data,
        data.schema,
        data[:],
        Ragged([], [0]),
        Loader(data, 1),
        formats.Csv(tmp_path / "a.csv"),
        transforms.DecodeImages("x"),
        transforms.Embeddings("x", [[1.0]]),
        transforms.Hash("x", 1),
        transforms.HoldOut("x"),
        transforms.Join("x", {"x": [1], "y": [1]}, on="x"),
        transforms.MaskItems("x", 1),
        transforms.Normalize.fit(data, "x"),
        transforms.Pad("x", 1),
        transforms.Pipeline([], dataset=data),
        transforms.RandomCrop("x", 1),
        transforms.SampleNegatives("x", 1, 1),
        transforms.Shift("x"),
        transforms.Stack("x", "y"),
        transforms.Truncate("x", 1),
        transforms.Vocabulary.fit(data, "x"),
    ]
    with_more_than_columns = {}
    for instance in instances:
        attributes = only_public(getattr(instance, "__dict__", ()))
        if attributes - {"columns"}:
            with_more_than_columns[type(instance).__name__] = attributes
    assert with_more_than_columns == {
        "Normalize": {"columns", "statistics"},
        "Vocabulary": {"columns", "first_id", "unknown_id"},
    }


def test_no_attribute_of_a_class_is_public_by_accident():
    for _, _, value in public_names():
        for owner in filter(is_ours, getattr(value, "__mro__", ())):
            arguments = inspect.signature(owner.__init__).parameters
            enum_members = getattr(owner, "__members__", ())
            intended = {*members_of(value), *arguments, *enum_members, *FOR_TRAINERS}
            assert only_public(vars(owner)) <= intended, owner


def test_no_module_is_public_by_accident():
    files = only_public([*os.listdir(ROOT / "gpuloader"), *os.listdir(ROOT / "frameworks")])
    files |= {f"merlin.{name}" for name in only_public(os.listdir(ROOT / "frameworks" / "merlin"))}
    modules = {module for module, _, _ in public_names()} - {"gpuloader"}
    documented = {module.removeprefix("gpuloader.") for module in modules}
    assert {name.removesuffix(".py") for name in files} == {*documented, "py.typed"}

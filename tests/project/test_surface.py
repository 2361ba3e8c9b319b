"""What programs may rely on. A line of `stored/surface.txt` may gain options, but never go."""

import inspect
import json
import os

import click

from docs.make_api import FOR_TRAINERS, is_ours, members_of, public_names, signature_of
from gpuloader import Dataset, Ragged, _cli, formats, transforms
from gpuloader._base import settings
from tests.helpers import ROOT, run_python, write

PROTOCOLS = "call contains enter exit getitem getitems iter len".split()  # noqa: SIM905


def python_lines():
    for module, name, value in public_names():
        yield f"{module}.{name}{signature_of(value)}"
        if not isinstance(value, type):
            continue
        bases = [b for b in value.__mro__ if b.__module__ in ("builtins", "collections.abc")]
        protocols = [each for each in PROTOCOLS if f"__{each}__" in dir(value)]
        if module == "gpuloader.keras":  # on torch, it is an IterableDataset too
            protocols = [each for each in protocols if each != "getitem"]
        if supports := [*(base.__name__ for base in bases[:-1][:1]), *protocols]:
            yield f"    is {', '.join(supports)}"
        for own, member in sorted(members_of(value).items()):
            if module != "gpuloader.keras" or own != "as_tf_dataset":
                yield f"    .{own}{signature_of(member)}"


def command_lines(command, path):
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", ())
        default = parameter.default if isinstance(parameter.default, int | str) else None
        spellings = " ".join([*parameter.opts, *parameter.secondary_opts])
        yield f"{path} {spellings}{f' {list(choices)}' * bool(choices)}" + f" = {default}" * bool(
            default
        )
    if isinstance(command, click.Group):
        for name, inner in sorted(command.commands.items()):
            yield f"{path} {name}"
            yield from command_lines(inner, f"{path} {name}")


def json_lines(folder):
    path = write(folder / "a.parquet", {"x": [1, 2]})
    for *words, arguments in [
        ("inspect", [path]),
        ("profile", [path]),
        ("cache", "build", [path, "--to", folder / "cache"]),
        ("cache", "describe", [folder / "cache"]),
    ]:
        report = json.loads(run_python("-m", "gpuloader", *words, *arguments, "--json").stdout)
        keys = report[0] if isinstance(report, list) else report
        yield f"gpuloader {' '.join(words)} --json gives {', '.join(sorted(keys))}"


def test_the_surface_is_pinned(tmp_path):
    lines = [*python_lines(), *command_lines(_cli._commands, "gpuloader"), *json_lines(tmp_path)]
    lines += [f"{name} = {' | '.join(values)}" for name, values in settings.CHOICES.items()]
    (tmp_path / "surface.txt").write_text("".join(f"{line}\n" for line in lines))
    pinned = (ROOT / "tests" / "stored" / "surface.txt").read_text().splitlines()
    assert lines == pinned, f"if all is an addition, copy {tmp_path / 'surface.txt'}"


def test_no_attribute_is_public_by_accident(tmp_path):
    from gpuloader.torch import Loader

    (tmp_path / "a.csv").write_text("a\n1\n")
    data = Dataset({"x": [1]})
    found = {
        type(each).__name__: sorted(n for n in getattr(each, "__dict__", ()) if n[0] != "_")
        for each in [
            *(data, data.schema, data[:], Ragged([], [0]), Loader(data, 1)),
            formats.Csv(tmp_path / "a.csv"),
            *(kind("x", 1) for kind in (transforms.Pad, transforms.Truncate, transforms.Hash)),
            *(kind("x") for kind in (transforms.Shift, transforms.DecodeImages)),
            *(kind.fit(data, "x") for kind in (transforms.Normalize, transforms.Vocabulary)),
            *(kind("x", 1) for kind in (transforms.RandomCrop, transforms.MaskItems)),
            transforms.HoldOut("x"),
            transforms.SampleNegatives("x", 1, 1),
            transforms.Join("x", {"x": [1], "y": [1]}, on="x"),
            transforms.Pipeline([], dataset=data),
            transforms.Stack("x", "y"),
            transforms.Embeddings("x", [[1.0]]),
        ]
    }
    assert {name: own for name, own in found.items() if own not in ([], ["columns"])} == {
        "Normalize": ["columns", "statistics"],
        "Vocabulary": ["columns", "first_id", "unknown_id"],
    }
    for _, _, value in public_names():
        for owner in filter(is_ours, getattr(value, "__mro__", ())):
            plain = {name for name in vars(owner) if name[0] != "_"} - FOR_TRAINERS
            declared = {*members_of(value), *inspect.signature(owner.__init__).parameters}
            assert plain <= declared | set(getattr(owner, "__members__", ())), owner


def test_no_module_is_public_by_accident():
    names = {name for folder in ("gpuloader", "frameworks") for name in os.listdir(ROOT / folder)}
    names |= {f"merlin.{path.name}" for path in ROOT.glob("frameworks/merlin/[!_]*")}
    modules = {module.partition(".")[2] for module, _, _ in public_names()} - {""}
    public = {name.removesuffix(".py") for name in names if name[0] != "_"}
    assert public == {*modules, "py.typed"}

"""Writes the API page from the docstrings: `python -m docs.make_api`. It needs the test extras."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

MODULES = ["gpuloader"]
MODULES += [f"gpuloader.{name}" for name in ("torch", "tensorflow", "jax", "keras")]
MODULES += ["gpuloader.transforms", "gpuloader.formats", "gpuloader.transformers"]
MODULES += ["gpuloader.merlin", "gpuloader.merlin.torch", "gpuloader.merlin.tensorflow"]
# Trainers ask for these, so they will change as those do.
FOR_TRAINERS = {"sampler", "batch_sampler", "num_batches", "on_epoch_end"}
FOR_TRAINERS |= {"get_jax_iterator", "get_tf_dataset", "get_torch_dataloader"}
FOR_TRAINERS |= {"collate_fn", "prefetch_factor", "evaluation_loop"}
FOR_TRAINERS |= {"get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"}
FIRST = "Dataset", "Loader", "mix"
PAGE = Path(__file__).parent / "reference" / "api.md"
OPENING = """# API

These names are the public ones, as are the [commands](command-line.md) and the
[variables](#environment-variables). A program that uses only them keeps working in every later
release. Anything else may change: a name that begins with `_`, a method that is there for a trainer
to call, and the wording of a message or a `repr`.

`help()` has an example for each. `python -m docs.make_api` makes this page from the docstrings.
"""
CLOSING = """## Environment variables

| Variable | Values, the default first | See |
| --- | --- | --- |
| `GPULOADER_CUDF` | `1`, `0`, `always`, `unchecked` | [GPU](gpu.md#cudf) |
| `GPULOADER_CUPY` | `1`, `0` | [GPU](gpu.md#torch-without-cupy) |
| `GPULOADER_DECODER` | `auto`, `arrow` | [Decoding](files.md#decoding) |
| `GPULOADER_KERNELS` | `auto`, `always`, `never` | [Compiling](command-line.md#compile) |
"""


def public_names() -> Iterator[tuple[str, str, Any]]:
    for module in map(importlib.import_module, MODULES):
        yield from ((module.__name__, name, getattr(module, name)) for name in module.__all__)


def members_of(value: Any) -> dict[str, Any]:
    """Those that we define, each from the first of our classes to do so."""
    ours = [each for each in getattr(value, "__mro__", ()) if is_ours(each)]
    return {
        name: member
        for owner in reversed(ours)
        for name, member in vars(owner).items()
        if not name.startswith("_") and name not in FOR_TRAINERS
        if isinstance(member, property | classmethod) or inspect.isfunction(member)
    }


def is_ours(value: Any) -> bool:
    return value.__module__.partition(".")[0] == "gpuloader"


def signature_of(value: Any) -> str:
    """Without annotations, `self` or `cls`."""
    if isinstance(value, property):
        return ""
    if isinstance(value, type) and not _has_own_arguments(value):
        return ""
    function = value.__init__ if isinstance(value, type) else getattr(value, "__func__", value)
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls") and function is not object.__init__
    ]
    return str(inspect.Signature(parameters))


def _has_own_arguments(kind: type) -> bool:
    return not issubclass(kind, Exception | Enum) and kind.__name__ != "Trainer"


def prose_of(docstring: str) -> str:
    """As Markdown, less the example."""
    text = docstring.partition("\n>>> ")[0].strip()
    text = re.sub(r"\n(?: {8}| {2}(?=\S))", " ", text)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.MULTILINE)
    return re.sub(r"(?<=[^\n])\n(?=[^\n-])", " ", text)


def page() -> str:
    sections, modules, described = [OPENING], set(), set()
    names = sorted(public_names(), key=lambda each: (MODULES.index(each[0]), each[1] not in FIRST))
    for module, name, value in names:
        if module not in modules:
            modules.add(module)
            sections.append(f"## {module}\n")
        call = name + signature_of(value)
        shown = "" if call in described or call == name else f"`{call}`\n\n"
        described.add(call)
        sections.append(f"### {name}\n\n{shown}{prose_of(inspect.getdoc(value))}\n")
        for own, member in members_of(value).items():
            # What loaders share is said once.
            docstring, call = inspect.getdoc(getattr(value, own)), own + signature_of(member)
            if (call, docstring) not in described:
                described.add((call, docstring))
                sections.append(f"**`.{call}`** {prose_of(docstring)}\n")
    return "\n".join([*sections, CLOSING])


if __name__ == "__main__":
    PAGE.write_text(page())

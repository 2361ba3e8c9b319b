"""Writes the API page from the docstrings: `python -m docs.make_api`. It needs the test extras."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

# The public modules, in the page's order.
MODULES = [
    "gpuloader",
    "gpuloader.torch",
    "gpuloader.tensorflow",
    "gpuloader.jax",
    "gpuloader.keras",
    "gpuloader.transforms",
    "gpuloader.formats",
    "gpuloader.transformers",
    "gpuloader.merlin",
    "gpuloader.merlin.torch",
    "gpuloader.merlin.tensorflow",
]
# These members are not public. Trainers ask for them, so they will change as the trainers do.
FOR_TRAINERS = {
    "batch_sampler",
    "collate_fn",
    "evaluation_loop",
    "get_eval_dataloader",
    "get_jax_iterator",
    "get_test_dataloader",
    "get_tf_dataset",
    "get_torch_dataloader",
    "get_train_dataloader",
    "num_batches",
    "on_epoch_end",
    "prefetch_factor",
    "sampler",
}
LISTED_FIRST = "Dataset", "Loader", "mix"  # within their module's section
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
    """Yield each public name as its module's name, its own name and its value."""
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            yield module_name, name, getattr(module, name)


def members_of(value: Any) -> dict[str, Any]:
    """Return the public methods and properties that our classes give a class, by name."""
    our_classes = [base for base in getattr(value, "__mro__", ()) if is_ours(base)]
    members = {}
    for owner in reversed(our_classes):  # so that an override replaces what it overrides
        for name, member in vars(owner).items():
            is_public = not name.startswith("_") and name not in FOR_TRAINERS
            is_code = isinstance(member, property | classmethod) or inspect.isfunction(member)
            if is_public and is_code:
                members[name] = member
    return members


def is_ours(value: Any) -> bool:
    """Return whether a class or function is defined in gpuloader."""
    return value.__module__.partition(".")[0] == "gpuloader"


def signature_of(value: Any) -> str:
    """Return a signature without annotations, `self` or `cls`, or "" if none is to be shown."""
    if isinstance(value, property):
        return ""
    if isinstance(value, type):
        if not _has_own_arguments(value):
            return ""
        function = value.__init__
    else:
        function = getattr(value, "__func__", value)  # unwraps a class method
    if function is object.__init__:
        return "()"
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def _has_own_arguments(cls: type) -> bool:
    """Return whether a class's arguments are ours to document, and not another library's."""
    return not issubclass(cls, Exception | Enum) and cls.__name__ != "Trainer"


def prose_of(docstring: str) -> str:
    """Return a docstring as Markdown, without its example."""
    text = docstring.partition("\n>>> ")[0].strip()
    # Join the indented continuation lines of an argument or a bullet.
    text = re.sub(r"\n(?: {8}| {2}(?=\S))", " ", text)
    # Turn the arguments and attributes into bullets, with no heading.
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", text, flags=re.MULTILINE)
    # Put each paragraph on one line.
    return re.sub(r"(?<=[^\n])\n(?=[^\n-])", " ", text)


def _page_order(entry: tuple[str, str, Any]) -> tuple[int, int]:
    """Return the sort key of one of `public_names`."""
    module, name, _ = entry
    return MODULES.index(module), 0 if name in LISTED_FIRST else 1


def page() -> str:
    """Return the text of the API page."""
    sections = [OPENING]
    current_module = None
    # The loaders share a signature and many members, and each of those is shown only once.
    seen_calls = set()
    seen_members = set()
    for module, name, value in sorted(public_names(), key=_page_order):
        if module != current_module:
            current_module = module
            sections.append(f"## {module}\n")

        sections.append(f"### {name}\n")
        signature = signature_of(value)
        call = name + signature
        if signature and call not in seen_calls:
            seen_calls.add(call)
            sections.append(f"`{call}`\n")
        sections.append(f"{prose_of(inspect.getdoc(value))}\n")

        for member_name, member in members_of(value).items():
            member_call = member_name + signature_of(member)
            docstring = inspect.getdoc(getattr(value, member_name))
            if (member_call, docstring) not in seen_members:
                seen_members.add((member_call, docstring))
                sections.append(f"**`.{member_call}`** {prose_of(docstring)}\n")
    return "\n".join([*sections, CLOSING])


if __name__ == "__main__":
    PAGE.write_text(page())

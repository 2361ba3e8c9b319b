"""The transform that turns text into token ids, with a Hugging Face tokenizer."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import needs_extra
from gpuloader._dataset.steps import Rng
from gpuloader._table import Column, Field, Ragged, Schema, TensorTable
from gpuloader._transforms.columnwise import Columnwise

_TRUNCATE_FROM_RIGHT = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}


class Tokenize(Columnwise):
    """Turns each string into an unpadded list of int64 token ids. A null is an empty string.

    Args:
        tokenizer: A `tokenizers.Tokenizer`, a fast tokenizer of `transformers`, the path of a
            `tokenizer.json` or of its folder, or a model's name on the Hugging Face Hub.
        max_length: The most tokens to keep, special ones included. By default all are, whatever
            the tokenizer is set to.
        special_tokens: Whether to add the tokenizer's special tokens.

    >>> settings = {
    ...     "version": "1.0",
    ...     "pre_tokenizer": {"type": "Whitespace"},
    ...     "model": {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"},
    ... }
    >>> _ = Path("tokenizer.json").write_text(json.dumps(settings))
    >>> Tokenize("text", "tokenizer.json")({"text": ["to be or"]})["text"].tolist()
    [[1, 2, 0]]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        tokenizer: Any,
        *,
        max_length: int | None = None,
        special_tokens: bool = True,
    ) -> None:
        with needs_extra("tokenizers", "tokenizers"):
            from tokenizers import Tokenizer

        super().__init__(columns)
        if isinstance(tokenizer, str | os.PathLike):
            file = _find_tokenizer_file(tokenizer)
            tokenizer = Tokenizer.from_file(file) if file else Tokenizer.from_pretrained(tokenizer)
        # A copy is configured through its JSON, since `tokenizers` 1.0 changed the methods.
        settings = _settings_of(tokenizer)
        settings["padding"] = None
        settings["truncation"] = None
        if max_length is not None:
            max_length = whole_number("max_length", max_length, 1)
            settings["truncation"] = {"max_length": max_length, **_TRUNCATE_FROM_RIGHT}
        self._json = json.dumps(settings)
        configured = Tokenizer.from_str(self._json)
        self._tokenizer = configured.compile() if hasattr(configured, "compile") else configured
        self._special_tokens = bool(special_tokens)

    def _arguments(self) -> dict[str, Any]:
        truncation = json.loads(self._json)["truncation"]
        return {
            "columns": self.columns,
            "tokenizer": self._json,
            "max_length": truncation["max_length"] if truncation else None,
            "special_tokens": self._special_tokens,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        with needs_extra("tokenizers", "tokenizers"):
            from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(arguments.pop("tokenizer"))
        return cls(tokenizer=tokenizer, **arguments)

    def _cache_key_parts(self) -> Any:
        return self.columns, self._json, self._special_tokens

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        vocabulary_size = self._tokenizer.get_vocab_size()
        for field in self._input_fields(schema):
            if field.kind != "string":
                raise self._wrong_type(field, "strings")
            fields[field.name] = Field(
                field.name, np.dtype(np.int64), depth=field.depth + 1, cardinality=vocabulary_size
            )
        return fields

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return self._map_values(table, self._tokenize)

    def _tokenize(self, text: Any, name: str) -> Ragged:
        strings = text.fill_null("").to_pylist()
        encodings = self._tokenizer.encode_batch(strings, add_special_tokens=self._special_tokens)
        lists = [encoding.ids for encoding in encodings]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        ids = np.fromiter(chain.from_iterable(lists), np.int64, count=offsets[-1])
        return Ragged._unchecked(ids, offsets)


def _settings_of(tokenizer: Any) -> dict[str, Any]:
    """Return the contents of the `tokenizer.json` that describes a tokenizer."""
    tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)  # `transformers` wraps it
    if hasattr(tokenizer, "to_str"):
        return json.loads(tokenizer.to_str())
    if type(tokenizer).__name__ == "CompiledTokenizer":
        pickled_arguments = tokenizer.__reduce__()[1]  # its JSON is the first of them
        return json.loads(pickled_arguments[0])
    raise TypeError(f"Tokenize needs a fast tokenizer, not a {type(tokenizer).__name__}")


def _find_tokenizer_file(name: str | os.PathLike[str]) -> str | None:
    """Return the path of a tokenizer's file, or None if `name` is a model's name on the Hub."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file():
        return str(file)
    # A mistyped path must not be sent to the Hub as a name.
    if not isinstance(name, str) or name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"Tokenize: there is no file {file}")
    return None

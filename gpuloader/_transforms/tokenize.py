"""Text to token ids, by a Hugging Face tokenizer."""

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
from gpuloader._table import Column, Field, Ragged, Schema, TensorTable
from gpuloader._transforms.columnwise import Columnwise

_FROM_THE_RIGHT = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}


class Tokenize(Columnwise):
    """Each string as a list of int64 token ids, unpadded. A null is an empty string.

    Args:
        tokenizer: A `tokenizers.Tokenizer`, a fast tokenizer of `transformers`, the path of a
            `tokenizer.json` or of its folder, or a model's name on the Hugging Face Hub.
        max_length: The most tokens to keep, special ones included. By default all are, whatever
            the tokenizer is set to.
        special_tokens: Whether to add them.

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
            file = _file_of(tokenizer)
            tokenizer = Tokenizer.from_file(file) if file else Tokenizer.from_pretrained(tokenizer)
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if hasattr(tokenizer, "to_str"):
            settings = json.loads(tokenizer.to_str())
        elif type(tokenizer).__name__ == "CompiledTokenizer":
            settings = json.loads(tokenizer.__reduce__()[1][0])
        else:
            raise TypeError(f"Tokenize needs a fast tokenizer, not a {type(tokenizer).__name__}")
        # Through its JSON, which is the same before and after version 1.0 changed the methods.
        settings["padding"] = settings["truncation"] = None
        if max_length is not None:
            most = whole_number("max_length", max_length, 1)
            settings["truncation"] = {"max_length": most, **_FROM_THE_RIGHT}
        self._json = json.dumps(settings)
        own = Tokenizer.from_str(self._json)
        self._tokenizer = own.compile() if hasattr(own, "compile") else own
        self._special_tokens = bool(special_tokens)

    def _arguments(self) -> dict[str, Any]:
        truncation = json.loads(self._json)["truncation"]
        return {
            "columns": self.columns,
            "tokenizer": self._json,
            "max_length": truncation and truncation["max_length"],
            "special_tokens": self._special_tokens,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        with needs_extra("tokenizers", "tokenizers"):
            from tokenizers import Tokenizer

        return cls(**{**arguments, "tokenizer": Tokenizer.from_str(arguments["tokenizer"])})

    def _cache_key_parts(self) -> Any:
        return self.columns, self._json, self._special_tokens

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields, size = {}, self._tokenizer.get_vocab_size()
        for field in self._inputs(schema):
            if field.kind != "string":
                raise self._unfit(field, "strings")
            name, depth = field.name, field.depth + 1
            fields[name] = Field(name, np.dtype(np.int64), (), depth, cardinality=size)
        return fields

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        return self._valuewise(table, self._tokens)

    def _tokens(self, text: Any, _: str) -> Ragged:
        encoded = self._tokenizer.encode_batch(
            text.fill_null("").to_pylist(), add_special_tokens=self._special_tokens
        )
        lists = [each.ids for each in encoded]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        return Ragged._unchecked(np.fromiter(chain(*lists), np.int64, offsets[-1]), offsets)


def _file_of(name: str | os.PathLike[str]) -> str | None:
    """None for a model's name. A mistyped path must not be sent to the Hub as one."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if file.is_file():
        return str(file)
    if not isinstance(name, str) or name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"Tokenize: there is no file {file}")
    return None

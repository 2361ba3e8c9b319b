"""Text to token ids, by a Hugging Face tokenizer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from gpuloader.errors import needs_extra, whole_number
from gpuloader.table import Column, Field, Ragged, Schema, TensorTable
from gpuloader.transforms.columnwise import Columnwise


class Tokenize(Columnwise):
    """Each string as a list of int64 token ids, unpadded. A null is an empty string.

    Args:
        tokenizer: A `tokenizers.Tokenizer`, a fast tokenizer of `transformers`, the path of a
            `tokenizer.json`, or a model's name on the Hugging Face Hub.
        max_length: The most tokens to keep, special ones included. By default all are, whatever
            the tokenizer is set to.
        special_tokens: Whether to add them.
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
            opener = Tokenizer.from_file if os.path.isfile(tokenizer) else Tokenizer.from_pretrained
            tokenizer = opener(os.fspath(tokenizer))
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(tokenizer, "to_str"):
            raise TypeError(f"Tokenize needs a fast tokenizer, not a {type(tokenizer).__name__}")
        # A copy, so that the user's keeps its settings.
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if max_length is not None:
            self._tokenizer.enable_truncation(whole_number("max_length", max_length, 1))
        self._special_tokens = bool(special_tokens)

    def _makings(self) -> Any:
        return self.columns, self._tokenizer.to_str(), self._special_tokens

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
        encoded = self._tokenizer.encode_batch_fast(
            text.fill_null("").to_pylist(), add_special_tokens=self._special_tokens
        )
        lists = [each.ids for each in encoded]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        return Ragged._trusted(np.fromiter(chain(*lists), np.int64, offsets[-1]), offsets)

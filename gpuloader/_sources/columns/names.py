"""Resolving the names in a dataset's arguments to the leaves of its source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from gpuloader._base.errors import unknown_column
from gpuloader._table import Path

Value = TypeVar("Value")


class NameResolver:
    """Finds the leaves that a name stands for.

    A name may be that of a column, or the dotted path of a field, before or after `rename`. A
    struct's name stands for all its leaves. A column `a.b` wins over the field `b` of a struct `a`.
    Methods take the name of the `argument` that is being resolved, for their error messages.
    """

    def __init__(
        self, columns: list[str], leaves: Iterable[Path], rename: Mapping[str, str], place: str
    ) -> None:
        self._place = place
        # A column that is not loaded has no leaves here.
        self._leaves_under: dict[Path, list[Path]] = {(name,): [] for name in columns}
        for leaf in leaves:
            for prefix in path_prefixes(leaf):
                self._leaves_under.setdefault(prefix, []).append(leaf)
        # Where two paths are spelled alike, the shorter comes later and wins.
        longest_first = sorted(self._leaves_under, key=len, reverse=True)
        self._path_by_old_name = {".".join(path): path for path in longest_first}
        self._path_by_new_name: dict[str, Path] = {}  # empty while `rename` itself is resolved
        self._renames = {self._path_of(old, "rename"): new for old, new in rename.items()}
        self._path_by_new_name = {
            self.batch_name(path): path for path in self._leaves_under if self._is_renamed(path)
        }

    def __contains__(self, name: str) -> bool:
        """Tell whether the source has a column or field of this name, before `rename`."""
        return name in self._path_by_old_name

    def leaves(self, name: str, argument: str, prefers_new_name: bool = False) -> list[Path]:
        """Return the leaves that `name` stands for. By default an old name wins over a new one."""
        if prefers_new_name and name in self._path_by_new_name:
            path = self._path_by_new_name[name]
        else:
            path = self._path_of(name, argument)
        return self._leaves_under.get(path, [])

    def by_leaf(self, argument: str, values: Mapping[str, Value]) -> dict[Path, Value]:
        """Convert values by name to values by leaf. A field's value wins over its struct's."""
        outermost_first = sorted(values, key=lambda name: len(self._path_of(name, argument)))
        return {
            leaf: values[name] for name in outermost_first for leaf in self.leaves(name, argument)
        }

    def batch_name(self, path: Path) -> str:
        """Return the name that batches give to `path`. The innermost rename around it applies."""
        for length in range(len(path), 0, -1):
            if path[:length] in self._renames:
                return ".".join([self._renames[path[:length]], *path[length:]])
        return ".".join(path)

    def _is_renamed(self, path: Path) -> bool:
        return not self._renames.keys().isdisjoint(path_prefixes(path))

    def _path_of(self, name: str, argument: str) -> Path:
        """Return the path that `name` spells, or raise if there is none."""
        if path := self._path_by_old_name.get(name) or self._path_by_new_name.get(name):
            return path
        # The fields of a column that is not loaded have not been looked at, so accept any.
        for column in dotted_prefixes(str(name)):
            if self._leaves_under.get((column,)) == []:
                return (name,)
        raise unknown_column(name, map(".".join, self._leaves_under), argument, self._place)


def path_prefixes(path: Path) -> list[Path]:
    """Return the paths of the structs around `path`, outermost first, and then `path` itself."""
    return [path[:length] for length in range(1, len(path) + 1)]


def dotted_prefixes(name: str) -> list[str]:
    """Return the columns that `name` could be, or lie in: for `a.b`, they are `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

"""How arguments spell columns: by old name or new, and by struct or by field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gpuloader._base.errors import unknown_column
from gpuloader._table import Path


class Names:
    """What each name stands for. A column `a.b` wins over the field `b` of a struct `a`."""

    def __init__(
        self, columns: list[str], leaves: Iterable[Path], rename: Mapping[str, str], place: str
    ) -> None:
        self._place = place
        self._inside: dict[Path, list[Path]] = {(name,): [] for name in columns}
        for leaf in leaves:
            for length in range(1, len(leaf) + 1):
                self._inside.setdefault(leaf[:length], []).append(leaf)
        self._old = {".".join(path): path for path in sorted(self._inside, key=len, reverse=True)}
        self._new: dict[str, Path] = {}
        self._renamed = {self._path(old, "rename"): new for old, new in rename.items()}
        self._new = {self.batch_name(path): path for path in self._inside if self._is_renamed(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._old

    def leaves(self, name: str, argument: str, new_first: bool = False) -> list[Path]:
        path = self._new[name] if new_first and name in self._new else self._path(name, argument)
        return self._inside.get(path, [])

    def by_leaf(self, argument: str, values: Mapping[str, Any]) -> dict[Path, Any]:
        """What is said of a field wins over what is said of its struct."""
        names = sorted(values, key=lambda name: len(self._path(name, argument)))
        return {leaf: values[name] for name in names for leaf in self.leaves(name, argument)}

    def batch_name(self, path: Path) -> str:
        for length in range(len(path), 0, -1):
            if path[:length] in self._renamed:
                return ".".join([self._renamed[path[:length]], *path[length:]])
        return ".".join(path)

    def _is_renamed(self, path: Path) -> bool:
        return any(path[:length] in self._renamed for length in range(1, len(path) + 1))

    def _path(self, name: str, argument: str) -> Path:
        if path := self._old.get(name) or self._new.get(name):
            return path
        # The fields of a column that is not loaded have not been looked at.
        if any(self._inside.get((start,)) == [] for start in starts_of(str(name))):
            return (name,)
        raise unknown_column(name, map(".".join, self._inside), argument, self._place)


def starts_of(name: str) -> list[str]:
    """`a.b` may be a column, or lie in the column `a`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

"""This module stands in for cuDF's dataframes, on top of the stand-in for pylibcudf.

Public names and parameters must be those of the real package.
"""

from tests.stand_ins import machine, pylibcudf


class Series:
    def __init__(self, data):
        self._column = data

    def head(self, n=5):
        return Series(pylibcudf._slice_column(self._column, 0, n))

    def to_arrow(self):
        if self._column.size():
            machine.count("cuDF to Arrow")
        return self._column._arrow

    def to_pylibcudf(self):
        return self._column, {}


class DataFrame:
    def __init__(self, data):
        self._columns = data

    @classmethod
    def from_arrow(cls, table):
        columns = {
            name: pylibcudf._column_from_arrow(table[name], stream=None)
            for name in table.column_names
        }
        return cls(columns)

    @property
    def columns(self):
        return list(self._columns)

    def __getitem__(self, arg):
        if isinstance(arg, str):
            return Series(self._columns[arg])
        if isinstance(arg, list):
            return DataFrame({name: self._columns[name] for name in arg})
        columns = {
            name: pylibcudf._slice_column(column, arg.start, arg.stop)
            for name, column in self._columns.items()
        }
        return DataFrame(columns)

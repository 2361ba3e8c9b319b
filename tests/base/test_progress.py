"""Progress bars are drawn on a terminal or in a notebook, and never into a pipe or a log."""

import io

import pytest

from gpuloader._base.progress import progress_bar, with_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Notebook, io.StringIO])
def test_where_bars_are_drawn(stream, monkeypatch):
    monkeypatch.setattr("sys.stderr", stderr := stream())
    assert list(with_progress(range(2000), 2000, "Counting")) == list(range(2000))
    progress_bar(desc="Writing").close()
    is_drawn = stream is not io.StringIO
    assert ("Counting" in stderr.getvalue(), "Writing" in stderr.getvalue()) == (is_drawn, is_drawn)


def test_no_standard_error_at_all(monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    assert len(list(with_progress(range(2000), 2000, "Counting"))) == 2000

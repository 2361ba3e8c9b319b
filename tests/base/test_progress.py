"""Progress bars are drawn on a terminal or in a notebook, and never into a pipe or a log."""

import io

import pytest

from gpuloader._base.progress import progress_bar, with_progress


class Terminal(io.StringIO):
    """A stream that claims to be a terminal."""

    def isatty(self):
        return True


class Notebook(io.StringIO):
    """A stream that claims to come from Jupyter's kernel."""

    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_class", "is_drawn"), [(Terminal, True), (Notebook, True), (io.StringIO, False)]
)
def test_bars_are_drawn_only_on_a_terminal_or_in_a_notebook(monkeypatch, stream_class, is_drawn):
    stderr = stream_class()
    monkeypatch.setattr("sys.stderr", stderr)
    # With this many items, the bar appears at once.
    assert list(with_progress(range(2000), 2000, "Counting")) == list(range(2000))
    progress_bar(desc="Writing").close()
    assert ("Counting" in stderr.getvalue()) == is_drawn
    assert ("Writing" in stderr.getvalue()) == is_drawn


def test_results_come_through_when_there_is_no_standard_error(monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    assert len(list(with_progress(range(2000), 2000, "Counting"))) == 2000

"""Sources for files other than Parquet. `Dataset` picks one by suffix; these take options too."""

from gpuloader._sources.arrow_ipc import ArrowIpc
from gpuloader._sources.image_folder import ImageFolder
from gpuloader._sources.text.base import TextLines
from gpuloader._sources.text.csv import Csv
from gpuloader._sources.text.json_lines import JsonLines

__all__ = ["ArrowIpc", "Csv", "ImageFolder", "JsonLines", "TextLines"]

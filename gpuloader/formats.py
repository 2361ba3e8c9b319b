"""Sources for files other than Parquet. `Dataset` picks one by suffix; these take options too."""

from gpuloader.sources.arrow_ipc import ArrowIpc
from gpuloader.sources.csv import Csv
from gpuloader.sources.image_folder import ImageFolder
from gpuloader.sources.json_lines import JsonLines
from gpuloader.sources.text import TextLines

__all__ = ["ArrowIpc", "Csv", "ImageFolder", "JsonLines", "TextLines"]

"""Chooses among the candidates of all families: filter, build, verify, time, rank and store."""

from pycudnn._search.bench import Bench
from pycudnn._search.ranking import choose, search
from pycudnn._search.result import Choice, SearchResult
from pycudnn._search.timing import copy_time

__all__ = ["Bench", "Choice", "SearchResult", "choose", "copy_time", "search"]

"""Chooses among the candidates of all families: filter, build, verify, time, rank and store."""

from pycudnn._engine.search.new_kernels import may_read_in_place, verify_copies
from pycudnn._engine.search.ranking import Ranking, choose, is_chosen, search
from pycudnn._engine.search.result import SearchResult
from pycudnn._engine.search.testbed import Testbed
from pycudnn._engine.search.timing import copy_time

__all__ = [
    "Ranking",
    "SearchResult",
    "Testbed",
    "choose",
    "copy_time",
    "is_chosen",
    "may_read_in_place",
    "search",
    "verify_copies",
]

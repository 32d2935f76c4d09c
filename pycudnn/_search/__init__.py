"""Chooses among the candidates of all families: filter, build, verify, time, rank and store."""

from pycudnn._search.demand import Demand, choose_for_call, wait_for_builds
from pycudnn._search.new_kernels import may_read_in_place, verify_copies
from pycudnn._search.ranking import Ranking, choose, search
from pycudnn._search.result import SearchResult
from pycudnn._search.testbed import Testbed
from pycudnn._search.timing import copy_time

__all__ = [
    "Demand",
    "Ranking",
    "SearchResult",
    "Testbed",
    "choose",
    "choose_for_call",
    "copy_time",
    "may_read_in_place",
    "search",
    "verify_copies",
    "wait_for_builds",
]

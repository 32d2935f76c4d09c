"""A search report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from pycudnn.cli import _charts, _wording
from pycudnn.cli._findings import Finding
from pycudnn.cli._markup import element
from pycudnn.cli._report import Report
from pycudnn.cli._terminal import Table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# So many passes start unfolded.
_OPEN = 3


def page(report: Report) -> str:
    heading = f"pycudnn search: {report.source.file}" if report.source else "pycudnn search"
    style = Element("style")
    style.text = (resources.files("pycudnn.cli") / "page.css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", heading),
        style,
    )
    body = element("body", element("h1", "pycudnn search"), *_overview(report))
    body.append(element("h2", "Candidates"))
    body.extend(_details(report, rank, finding) for rank, finding in enumerate(report.findings, 1))
    return f"<!doctype html>\n{tostring(element('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _overview(report: Report) -> Iterator[Element]:
    options = report.options
    rules = [f"workspace limit {_wording.size(options.workspace_limit)}"]
    rules += [name for name in ("verify", "deterministic", "allow_tf32") if getattr(options, name)]
    rules += [f"only {options.algorithm}"] if options.algorithm else []
    yield element("p", f"{_wording.setting(report.card.name, report.versions)}; {', '.join(rules)}", class_="quiet")
    if report.source:
        yield element("p", _wording.contents(report), class_="quiet")
    yield from (element("p", text, class_="trouble") for text in _wording.troubles(report))
    yield from (element("p", text, class_="caution") for text in _wording.cautions(report))
    compared, baseline_us, best_us = _wording.totals(report)
    baseline = _wording.baseline_name(report)
    if compared:
        figures = {
            f"all calls, {baseline}": _wording.duration(baseline_us),
            "all calls, best": _wording.duration(best_us),
            "speed-up": _wording.ratio(baseline_us, best_us),
            "passes in these sums": f"{compared} of {len(report.findings) + len(report.pending)}",
        }
        tiles = (element("div", element("b", figure), name) for name, figure in figures.items())
        yield element("div", *tiles, class_="figures")
    if any(finding.best_us for finding in report.findings):
        yield element("h2", "Time per pass, over all its calls")
        yield _charts.legend(("baseline", baseline), ("best", "best"))
        yield _charts.time_per_pass(report.findings)
    if report.source and report.findings:
        yield element("h2", "By time to be saved" if report.card.timed else "Passes")
        yield _table(_wording.workload_table(report))


def _details(report: Report, rank: int, finding: Finding) -> Element:
    summary = element("summary", f"{rank}. {_wording.title(finding.item)}")
    details = element("details", summary, id=f"pass{rank}", **({"open": ""} if rank <= _OPEN else {}))
    if remarks := list(_wording.remarks(finding)):
        details.append(_terms(remarks))
    if (chart := _charts.time_against_workspace(finding, report.options.workspace_limit)) is not None:
        baseline = "ran" if finding.ran else "heuristic"
        keys = (("best", "best"), ("baseline", baseline), ("other", "usable"), ("excluded", "passed over"))
        details.append(element("figure", _charts.legend(*keys), chart))
    if finding.usable:
        details.append(_table(_wording.candidate_table(finding), "tall names"))
    unusable = _wording.passed_over(finding, report.options.workspace_limit)
    if passed := [(status, f"{' '.join(names)}: {reason}") for status, names, reason in unusable]:
        details.extend((element("h3", "Passed over"), _terms(passed)))
    return details


def _terms(pairs: list[tuple[str, str]]) -> Element:
    terms = element("dl")
    for term, text in pairs:
        kind = "bad" if term in ("wrong", "failed") else ""
        terms.extend((element("dt", term, class_=kind), element("dd", " ".join(text.split()))))
    return terms


def _table(table: Table, kind: str = "") -> Element:
    def row(tag: str, cells: tuple[str, ...]) -> Element:
        kinds = ("number" if index < table.numeric else "" for index in range(len(cells)))
        return element("tr", *(element(tag, cell, class_=kind) for cell, kind in zip(cells, kinds, strict=True)))

    head = element("thead", row("th", tuple(table.headings)))
    body = element("tbody", *(row("td", tuple(cells)) for cells in table.rows))
    return element("div", element("table", head, body), class_=f"scroll {kind}")

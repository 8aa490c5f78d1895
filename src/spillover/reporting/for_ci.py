"""An audit as a build server wants it: JUnit XML, and a summary in Markdown."""

from xml.etree import ElementTree

from spillover.core.files import write_text
from spillover.reporting import findings
from spillover.reporting.audits import AuditWords
from spillover.reporting.tables import markdown_table, markdown_text, one_line
from spillover.store.results import Results


def write_for_ci(results: Results) -> None:
    assert results.audit
    words, gate = AuditWords(results, results.audit), results.audit["gate"]
    verdict, notes = words.verdict(), [*findings.warnings(results), *findings.notes(results), findings.CAVEAT]
    blocks = [
        f"## {markdown_text(verdict.headline)}\n",
        *(f"{markdown_text(each)}\n" for each in verdict.details),
    ]
    blocks += [
        markdown_table(*words.table()),
        markdown_table(list(words.facts()), [list(words.facts().values())]),
    ]
    write_text(
        results.folder.path / "summary.md",
        "\n".join([*blocks, *(f"{markdown_text(each)}\n" for each in notes)]),
    )

    failures = sum(each["outcome"] != "pass" for each in gate)
    suite = ElementTree.Element(
        "testsuite", name="spillover", tests=str(1 + len(gate)), failures=str(failures)
    )
    name = one_line(results.audit["model"])
    ElementTree.SubElement(suite, "testcase", classname=name, name="checks")
    for finding in gate:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=finding["test"])
        if finding["outcome"] != "pass":
            ElementTree.SubElement(
                case, "failure", type=finding["outcome"], message=one_line(finding["text"])
            )
    write_text(results.folder.path / "junit.xml", ElementTree.tostring(suite, "unicode") + "\n")

//! Sums up JUnit reports. The test cases are counted, since runners disagree about the totals in
//! a suite's attributes, and some write none.

use blastwall_protocol::rest::{TestFailure, TestSummary};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use super::failure::printable;

const FAILURES: usize = 10;
const NAME_CHARS: usize = 200;
const MESSAGE_CHARS: usize = 400;
const DEPTH: usize = 64;

/// Ordered so that the worst of a case's marks counts.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Mark {
    Passed,
    Skipped,
    Error,
    Failed,
}

/// `None` for XML of another kind. No entity is expanded but XML's own five.
pub fn summarise(xml: &str) -> Result<Option<TestSummary>, String> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let (mut summary, mut open, mut case) = (None::<TestSummary>, Vec::new(), None);
    let mut in_failure = false;
    loop {
        let event = match reader.read_event() {
            Ok(event) => event,
            Err(_) if summary.is_none() => return Ok(None),
            Err(error) => return Err(error.to_string()),
        };
        match event {
            Event::Start(tag) => {
                let name = tag.local_name().into_inner();
                if summary.is_none() && !matches!(name, "testsuites" | "testsuite") {
                    return Ok(None);
                }
                summary.get_or_insert_default();
                if open.len() == DEPTH {
                    return Err(format!("it is nested more than {DEPTH} deep"));
                }
                if name == "testcase" {
                    case = Some((Mark::Passed, test_case(&tag, open.last())));
                } else if let Some((mark, failure)) = &mut case
                    && let Some(new) = mark_of(name).filter(|new| new > mark)
                {
                    (*mark, failure.message) = (new, attribute(&tag, "message", MESSAGE_CHARS));
                    in_failure = true;
                }
                let suite = (name == "testsuite").then(|| attribute(&tag, "name", NAME_CHARS));
                open.push(suite.unwrap_or_default());
            }
            Event::Text(_) | Event::CData(_) if in_failure => {
                if let Some((_, failure)) = case.as_mut().filter(|case| case.1.message.is_empty()) {
                    failure.message = printable(&event, MESSAGE_CHARS);
                }
            }
            Event::End(tag) => {
                open.pop();
                in_failure = false;
                if tag.local_name().into_inner() == "testcase"
                    && let (Some(summary), Some((mark, failure))) = (&mut summary, case.take())
                {
                    count(summary, mark, failure);
                }
            }
            Event::Eof if open.is_empty() => return Ok(summary),
            Event::Eof => return Err("it is cut short".into()),
            _ => {}
        }
    }
}

pub fn merge(all: &mut TestSummary, more: TestSummary) {
    all.total += more.total;
    all.passed += more.passed;
    all.failed += more.failed;
    all.errors += more.errors;
    all.skipped += more.skipped;
    all.failures.extend(more.failures);
    all.failures.truncate(FAILURES);
}

fn mark_of(element: &str) -> Option<Mark> {
    match element {
        "skipped" => Some(Mark::Skipped),
        "error" => Some(Mark::Error),
        "failure" => Some(Mark::Failed),
        _ => None,
    }
}

fn test_case(tag: &BytesStart, suite: Option<&String>) -> TestFailure {
    let class = attribute(tag, "classname", NAME_CHARS);
    // Node's runner gives every case the class `test`.
    let suite = suite.filter(|_| class.is_empty() || class == "test").cloned().unwrap_or(class);
    TestFailure { suite, name: attribute(tag, "name", NAME_CHARS), message: String::new() }
}

fn count(summary: &mut TestSummary, mark: Mark, failure: TestFailure) {
    summary.total += 1;
    *match mark {
        Mark::Passed => &mut summary.passed,
        Mark::Skipped => &mut summary.skipped,
        Mark::Error => &mut summary.errors,
        Mark::Failed => &mut summary.failed,
    } += 1;
    if mark >= Mark::Error && summary.failures.len() < FAILURES {
        summary.failures.push(failure);
    }
}

fn attribute(tag: &BytesStart, name: &str, most: usize) -> String {
    let Ok(Some(found)) = tag.try_get_attribute(name) else { return String::new() };
    let value = found.normalized_value(XmlVersion::Implicit1_0);
    printable(value.as_deref().unwrap_or(&found.value), most)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(xml: &str) -> ([u64; 5], Vec<String>) {
        let it = summarise(xml).unwrap().unwrap();
        let line = |it: &TestFailure| format!("{}|{}|{}", it.suite, it.name, it.message);
        let counts = [it.total, it.passed, it.failed, it.errors, it.skipped];
        (counts, it.failures.iter().map(line).collect())
    }

    #[test]
    fn the_style_of_pytest() {
        let (counts, failures) = digest(
            r#"<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest" tests="9">
            <testcase classname="t" name="ok"><system-out>x</system-out></testcase>
            <testcase classname="t" name="bad"><failure message="1 &lt; 0&#10;b">long</failure>
            <error message="teardown"/></testcase>
            <testcase classname="t" name="skip"><skipped message="no"/></testcase>
            <testcase classname="" name="load"><error message="import"/></testcase>
            </testsuite></testsuites>"#,
        );
        assert_eq!(counts, [4, 1, 1, 1, 1]);
        assert_eq!(failures, ["t|bad|1 < 0 b", "pytest|load|import"]);
    }

    #[test]
    fn the_styles_of_node_and_jest() {
        let (counts, failures) = digest(
            "\u{feff}<testsuites><testcase name='top' classname='test'/><testsuite name='math'>
            <testcase name='adds' classname='test' failure='x'><failure>\n<![CDATA[Error: \x1b[31m]]>
            </failure></testcase></testsuite><!-- tests 2 --></testsuites>",
        );
        assert_eq!(counts, [2, 1, 1, 0, 0]);
        assert_eq!(failures, [r"math|adds|Error: \u{1b}[31m"]);
    }

    #[test]
    fn a_hostile_or_foreign_file_costs_little() {
        let entity = r#"<!DOCTYPE a [<!ENTITY e SYSTEM "file:///e">]>
            <testsuite><testcase name="&e;"><failure>&e;</failure></testcase></testsuite>"#;
        assert_eq!(digest(entity).1, ["|&e;|"]);
        let many = "<testcase><failure/></testcase>".repeat(50);
        assert_eq!(digest(&format!("<testsuite>{many}</testsuite>")).1.len(), FAILURES);
        assert!(summarise(&"<testsuite>".repeat(100)).unwrap_err().contains("deep"));
        assert!(summarise("<testsuite><testcase/>").unwrap_err().contains("cut short"));
        assert_eq!((summarise("<coverage/>"), summarise("")), (Ok(None), Ok(None)));
    }
}

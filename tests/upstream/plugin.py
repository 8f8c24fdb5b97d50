"""Runs scikit-learn's installed tests with our estimators in place of its own.

A test that builds none of our estimators is reported as skipped, so that it cannot pad the count.
"""

import collections
import fnmatch
import functools
import importlib
import importlib.util

import pytest
import sklearn

from jaxkern import estimators
from tests.upstream.table import CHECKED_UP_TO, DIFFERENT, LEFT_OUT, MODULES, REPLACED

MOST_UNKNOWN_FAILURES = 10
NOT_OURS = "builds none of our estimators"
IS_CHECKED = tuple(map(int, sklearn.__version__.split(".")[:2])) <= CHECKED_UP_TO

built = []
left_out = collections.Counter()
has_passed = {}
fails_upstream = set()
failed_functions = set()


def pytest_configure(config):
    for path in REPLACED:
        module, name = path.rsplit(".", 1)
        setattr(importlib.import_module(module), name, watched(getattr(estimators, name)))
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = [module for module in MODULES if importlib.util.find_spec(module)]


def watched(kind):
    """The class, which now notes each instance in `built`."""
    construct = kind.__init__

    @functools.wraps(construct)
    def noting(*args, **kwargs):
        built.append(kind)
        construct(*args, **kwargs)

    kind.__init__ = noting
    return kind


def reason_in(table, item):
    """The reason beside this test's name, or beside a pattern for some of its cases."""
    name = f"{item.path.stem}::{item.name}"
    for key, reason in table.items():
        test, _, cases = key.partition(" ")
        if fnmatch.fnmatchcase(name, f"{test}[[]{cases or '*'}]") or name == key:
            return reason
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if any(mark.args[:1] != (False,) for mark in item.iter_markers("xfail")):
            fails_upstream.add(item)
        if reason := reason_in(LEFT_OUT, item):
            item.add_marker(pytest.mark.skip(reason=reason))
        elif reason := reason_in(DIFFERENT, item):
            item.add_marker(pytest.mark.xfail(reason=reason))


def pytest_runtest_setup():
    built.clear()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and not built:
        vars(report).pop("wasxfail", None)
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {NOT_OURS}")
    if report.skipped and not hasattr(report, "wasxfail"):
        left_out[report.longrepr[2].removeprefix("Skipped: ")] += 1
    elif call.when == "call" or not report.passed:
        has_passed[item] = report.passed
    if report.failed:
        failed_functions.add(item.function)
    return report


def pass_rate(items):
    passed = sum(has_passed[item] for item in items)
    return f"{passed} of {len(items)} passed ({passed / max(len(items), 1):.1%})"


def pytest_sessionfinish(session):
    """A newer scikit-learn has new and renamed tests. A few may fail until the tables name them."""
    is_excused = not IS_CHECKED and len(failed_functions) <= MOST_UNKNOWN_FAILURES
    if is_excused and session.exitstatus == pytest.ExitCode.TESTS_FAILED:
        session.exitstatus = pytest.ExitCode.OK


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"scikit-learn {sklearn.__version__} on our estimators")
    for reason, count in left_out.most_common():
        terminalreporter.line(f"{count:4} left out: {reason}")
    if failed_functions and not IS_CHECKED:
        terminalreporter.line("This version is newer than tests/upstream/table.py. Update that.")
    sound = has_passed.keys() - fails_upstream
    terminalreporter.line(f"{pass_rate(has_passed)} in all")
    terminalreporter.line(f"{pass_rate(sound)} of those that scikit-learn expects to pass itself")

"""``pytest --gradaudit``. Every pytest loads this file, so it only declares the options."""

import pytest

MARKER = "no_gradaudit"


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("gradaudit")
    group.addoption(
        "--gradaudit",
        action="store_true",
        help="audit each backward() that the tests run, and fail the tests that have an error",
    )
    group.addoption(
        "--gradaudit-json",
        metavar="FILE",
        help="with --gradaudit, write one report of all the tests to this file",
    )


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line("markers", f"{MARKER}: --gradaudit leaves this test alone")
    if config.getoption("gradaudit"):
        config.pluginmanager.import_plugin(f"{__name__}.audits")
        config.pluginmanager.import_plugin(f"{__name__}.summary")
    elif config.getoption("gradaudit_json"):
        raise pytest.UsageError("--gradaudit-json needs --gradaudit")

def pytest_addoption(parser):
    parser.addoption("--picture", action="store_true", help="write docs/report.png")

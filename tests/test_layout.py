"""Benchmarks may use the tests' helpers, and never the other way round: no check depends on a benchmark."""

import re

from tests.loopback import ROOT

# An import, or a module's name in quotes, as given to `python -m` or `import_module`.
USES_A_BENCHMARK = re.compile(
    r"""^\s*(from|import) benchmarks\b|["']benchmarks\.(?!md|png)\w""", re.MULTILINE
)


def test_no_test_uses_a_benchmark():
    files = sorted((ROOT / "tests").rglob("*.py"))
    assert files
    assert [path for path in files if USES_A_BENCHMARK.search(path.read_text())] == []

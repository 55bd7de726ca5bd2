"""Imports point up the table in docs/architecture.md, and use nothing private of JAX's."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = re.findall(
    r"^\| [\w ]+ \| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
)
DEPTH = {
    name: depth for depth, row in enumerate(ROWS) for name in re.findall(r"`([\w/]+?)/?`", row)
}


def depth_of(dotted):
    path = dotted.split(".")[1:]
    return DEPTH.get("/".join(path[:2]), DEPTH.get(path[0]) if path else len(ROWS) - 1)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_up():
    for path in ROOT.glob("hipjax/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        own = len(ROWS) if module.startswith("hipjax.__") else depth_of(module)
        assert own is not None, f"{module} is not in the table"
        for name in imports(path):
            assert not name.startswith(("jax._src", "jax.core")), f"{module} imports {name}"
            if name.startswith("hipjax"):
                assert depth_of(name) <= own, f"{module} imports {name}"


def test_only_the_border_asks_whether_it_is_being_traced():
    pure = ["tree", "pyramid", "conditional", "views", "train"]
    pure += [
        f"hip/{x}"
        for x in ("analysis", "forest", "likelihood", "inference", "statistics", "maximising")
    ]
    for path in ROOT.glob("hipjax/**/*.py"):
        if path.relative_to(ROOT / "hipjax").as_posix().startswith(tuple(pure)):
            assert not re.search(r"is_traced|is_tracer|concrete\(", path.read_text()), path

"""A name that is searched for leads to one place."""

import ast
from collections import defaultdict

from qplan.build.cache.environment import source_files


def test_one_public_class_name_means_one_class():
    homes = defaultdict(set)
    for path in {path.resolve() for name, path in source_files().items() if name.endswith(".py")}:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].add(str(path))
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

"""Fails unless a JUnit report shows conformance tests passing on every back end."""

import re
import sys
import typing
from xml.etree import ElementTree

from qplan.data.target import Backend

passed = [
    re.split(r"[\[\]-]", case.attrib["name"])
    for case in ElementTree.parse(sys.argv[1]).iter("testcase")
    if "test_conformance" in case.attrib["classname"]
    and not {"skipped", "failure", "error"} & {part.tag for part in case}
]
for backend in typing.get_args(Backend):
    count = sum(backend in words for words in passed)
    if not count:
        sys.exit(f"no conformance test passed on {backend}")
    print(f"{backend}: {count} conformance tests ran")

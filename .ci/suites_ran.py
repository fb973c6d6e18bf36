"""Fails unless a JUnit report shows passes in the suites that skip where a tool is missing.

They are conformance and Arm on every back end, the runner on Python 3.10, and report.html in a browser.
"""

import re
import sys
from xml.etree import ElementTree

from qplan.backends import BACKENDS

passed = [
    set(re.split(r"[\[\].-]", f"{case.attrib['classname']}.{case.attrib['name']}"))
    for case in ElementTree.parse(sys.argv[1]).iter("testcase")
    if not {"skipped", "failure", "error"} & {part.tag for part in case}
]
wanted = [("test_conformance", backend) for backend in (*BACKENDS, "toy")]
wanted += [("test_arm", f"test_a_{model}_passes_its_check") for model in ("decoder", "cnn")]
wanted += [("test_python_310", word) for word in ("TestBundles", "TestTheRunnersOwnTests")]
for suite, word in [*wanted, ("test_tvm", "TestUnderQemu"), ("test_page", "TestInChromium")]:
    count = sum({suite, word} <= words for words in passed)
    if not count:
        sys.exit(f"no test of {suite} passed for {word}")
    print(f"{suite}, {word}: {count} tests ran")

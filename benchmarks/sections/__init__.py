"""A section is a function of the options and a model, in two steps.

Calling it makes whatever it needs, untimed. It returns a function that measures, and yields the tables.
"""

from collections.abc import Callable, Iterator

from report import Result

Measure = Callable[[], Iterator[Result]]

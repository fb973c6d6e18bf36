"""The one form in which a model's images are refused."""

from qplan.errors import QplanError

TEXT_ONLY = "add --text-only to compile its text part alone"


def refusal(place: str, cause: str) -> QplanError:
    """`cause` names the module, and what it does."""
    return QplanError(f"{place}: qplan cannot compile how it reads images: {cause}; {TEXT_ONLY}")

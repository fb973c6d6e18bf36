"""One end's direct links for one generation: its channels to other hosts, and its groups' links."""

from collections.abc import Callable, Iterable, Mapping

from ..engines.exchange import DirectLink
from ..engines.group import LocalGroup
from ..errors import BundleError, StageError
from .channels import Channel
from .ciphers import Cipher
from .wires import Wire


class Circuit:
    """Links those of the `groups` that the plan spreads over hosts. `on_fault` hears of their failures."""

    def __init__(
        self,
        host: str | None,
        links: Mapping[Wire, DirectLink],
        cipher: Cipher,
        groups: Iterable[LocalGroup],
        on_fault: Callable[[StageError], object],
    ) -> None:
        ends = {wire.ends_from(host): link for wire, link in links.items()}
        self.hosts = {far.host for _, far in ends}
        self.channels = {far.host: Channel(link, cipher) for (_, far), link in ends.items() if not far.stage}
        between = {(near.stage, far.stage): link for (near, far), link in ends.items() if far.stage}
        linked = {stage for stage, _ in between}
        self._groups = [group for group in groups if any(each.name in linked for each in group.members)]
        for group in self._groups:
            group.link(between, on_fault)

    def cut(self, cause: BundleError | None = None) -> None:
        """From any thread. Whatever waits on a link ends, a group's pass with `cause`."""
        for group in self._groups:
            group.unlink(cause)
        for channel in self.channels.values():
            channel.cut()

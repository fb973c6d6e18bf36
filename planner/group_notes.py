"""Groups in words: what a chosen one spends on its exchanges, or what link would make one pay."""

from collections.abc import Iterator

from qplan.data.groups import devices_of
from qplan.data.units import format_seconds
from qplan.planner.cost.predictor import Predictor
from qplan.planner.cost.topology import buses, crowded
from qplan.planner.placement import has_group, spans
from qplan.planner.search.front import Candidate
from qplan.planner.search.margin import MODEL_ERROR
from qplan.planner.undivided import on_undivided

_FASTER_BITS_S = (1e9, 2.5e9, 10e9, 25e9)  # of the usual kinds of Ethernet
_LEAST_LATENCY_S = 5e-6  # that any cable with a socket at each end could reach


def notes(chosen: Candidate, predictor: Predictor) -> Iterator[str]:
    if has_group(site for site, _ in chosen.layout[0]):
        for site, start, stop in spans(chosen.layout[0]):
            if site in predictor.groups:
                yield from _on_chosen(site, start, stop, predictor)
                yield from _on_untimed(site, len(chosen.layout[0]) == 1, predictor)
                yield from on_undivided(predictor.groups[site], start, stop, predictor.profile)
    elif not predictor.target.overlapped and (advice := _on_links(chosen, predictor)):
        yield advice


def _on_chosen(site: str, start: int, stop: int, predictor: Predictor) -> Iterator[str]:
    work, link = predictor.workflow.tables()[-1].work[site], predictor.groups[site].link
    assert work.exchanges
    exchange_s, whole_s = (each[stop] - each[start] for each in (work.exchanges.seconds, work.seconds))
    yield (
        f"group {site}: of ~{format_seconds(whole_s)} for a token in its layers, its exchanges take"
        f" ~{format_seconds(exchange_s)}, at ~{format_seconds(link.latency_s)} a round"
    )
    target, names = predictor.target, devices_of(site)
    for cores, views in crowded(target, names):
        yield f"group {site}: {', '.join(views)} share {cores} cores, so they take turns"
    for bus in buses(target, names):
        sharers = f"group {site}: {', '.join(bus.devices)}"
        if bus.takes_turns:
            yield f"{sharers} are on one host and state no `threads`, so they take turns"
        elif bus.bytes_s:
            yield f"{sharers} share one memory, whose bandwidth bounds their decoding"


def _on_untimed(site: str, is_whole: bool, predictor: Predictor) -> Iterator[str]:
    """Latency counts many times over in a group, so a guess at it can turn the gain into a loss."""
    names, layers = devices_of(site), len(predictor.profile.layers)
    if not predictor.workflow.topology.has_untimed_exchange(names):
        return
    alone_s = {
        name: predictor.predict((((name, layers),),))[0].latency_s
        for name in names
        if is_whole and predictor.fits(((name, layers),))
    }
    risk = ""
    if alone_s:
        best = min(alone_s, key=alone_s.__getitem__)
        need = _Need(site, alone_s[best], predictor)
        if need.request_s < alone_s[best]:
            risk = (
                f", and past ~{format_seconds(need.latency_s(need.bits_s))} one way, {best} alone is faster"
            )
    yield f"group {site}: its exchange is not timed{risk}; time it with `qplan calibrate --links`"


def _on_links(chosen: Candidate, predictor: Predictor) -> str | None:
    """For the group that asks least of its link, to save more time than the model may err by."""
    layers, wanted_s = len(predictor.profile.layers), (1 - MODEL_ERROR) * chosen.time_s
    found = [
        _Need(site, wanted_s, predictor) for site in predictor.groups if predictor.fits(((site, layers),))
    ]
    if not found:
        return None
    gain = f"{MODEL_ERROR:.0%} of a request's time"
    if fast := [need for need in found if need.request_s <= wanted_s]:
        best = min(fast, key=lambda need: need.request_s)
        return (
            f"groups: {best.site} is predicted to save {1 - best.request_s / chosen.time_s:.0%} of the"
            f" time, but the objective or the limits rank it lower; to take it, add --split {best.site}"
        )
    present = min(need.bits_s for need in found)
    for bits_s in (present, *(each for each in _FASTER_BITS_S if each > present)):
        best = max(found, key=lambda need: need.latency_s(bits_s))
        if (latency_s := best.latency_s(bits_s)) >= _LEAST_LATENCY_S:
            return (
                f"groups: {best.site} would save {gain} on links of {bits_s / 1e9:.3g} Gbit/s and at most"
                f" ~{format_seconds(latency_s)} one way; theirs have {best.bits_s / 1e9:.3g} Gbit/s and"
                f" {format_seconds(best.present_s)}"
            )
    return f"groups: none would save {gain}, on any link"


class _Need:
    """What a group that runs the whole model asks of its links, to end a request in `wanted_s`."""

    def __init__(self, site: str, wanted_s: float, predictor: Predictor) -> None:
        names, link, constants = devices_of(site), predictor.groups[site].link, predictor.constants
        self.site = site
        self.request_s = predictor.predict((((site, len(predictor.profile.layers)),),))[0].latency_s
        self._rounds = self._sent_bytes = 0.0
        for runs, table in zip(predictor.runs, predictor.workflow.tables(), strict=False):
            exchanges = table.work[site].exchanges
            assert exchanges
            self._rounds += runs * exchanges.rounds
            self._sent_bytes += runs * exchanges.sent_bytes
        spent_s = self._rounds * link.latency_s + self._sent_bytes / link.bytes_s
        own_s = (
            self._rounds * (len(names) - 1) * constants.message_s
            + self._sent_bytes / constants.cipher_bytes_s
        )
        self._spare_s = wanted_s - (self.request_s - spent_s) - own_s
        routes = [predictor.workflow.topology.routes[names[0], name] for name in names[1:]]
        self.bits_s = 8 * min(route.bytes_s for route in routes)
        self.present_s = max(route.latency_s for route in routes)

    def latency_s(self, bits_s: float) -> float:
        """The most that a link of this rate may have."""
        return (self._spare_s - 8 * self._sent_bytes / bits_s) / self._rounds

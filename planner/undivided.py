"""Says what a tensor-parallel group does not divide, and so repeats on its members or leaves to a few."""

from collections.abc import Iterator, Sequence

from qplan.data.profile import Layer, Profile, Step
from qplan.planner.cost.group import Group

_WORTH_A_NOTE = 0.05  # of the undivided stage's weights, or of its cache


def on_undivided(group: Group, start: int, stop: int, profile: Profile) -> Iterator[str]:
    """For the group's stage of the layers from `start` up to `stop`."""
    every = profile.layers_on(group.members[0].device)
    whole, parts = every[start:stop], [layers[start:stop] for layers in group.layers.values()]
    remarks = [
        *_on_weights(whole),
        *_on_caches(whole, parts),
        *_on_idle_members(group, whole),
        *(
            f"the cut after {every[edge - 1].name} is inside a branch, so every member repeats the stage's"
            " part of that branch, which the prediction does not count"
            for edge in (start, stop)
            if edge and every[edge - 1].ends_divided
        ),
    ]
    return (f"group {group.site}: {remark}" for remark in remarks)


def _on_weights(whole: Sequence[Layer]) -> Iterator[str]:
    """Of those that a token is multiplied with. A table that is only looked up costs no time."""

    def repeated(layer: Layer) -> float:
        return layer.bytes.fixed - sum(each.bytes.fixed for each in layer.divisions)

    share = sum(map(repeated, whole)) / max(1.0, sum(layer.cost(Step()).bytes for layer in whole))
    if share > _WORTH_A_NOTE:
        yield (
            f"{share:.0%} of the weights that a token reads cannot be divided, so every member holds"
            f" and reads them; the largest part is in {max(whole, key=repeated).name}"
        )


def _on_caches(whole: Sequence[Layer], parts: Sequence[Sequence[Layer]]) -> Iterator[str]:
    def token_bytes(layers: Sequence[Layer]) -> int:
        return sum(cache.bytes_per_token for layer in layers for cache in layer.caches)

    if (held := sum(map(token_bytes, parts))) > (1 + _WORTH_A_NOTE) * token_bytes(whole):
        yield (
            f"together its members hold {held / token_bytes(whole):.2g} times the KV cache, since those that"
            " share a KV head each keep it"
        )


def _on_idle_members(group: Group, whole: Sequence[Layer]) -> Iterator[str]:
    shares = [member.share for member in group.members]
    for rank, member in enumerate(group.members):
        idle = [x for x in whole if x.divisions and not any(d.grain.parts(shares)[rank] for d in x.divisions)]
        if idle:
            more = f" and {len(idle) - 1} more layers" * bool(idle[1:])
            yield f"{member.device} gets no heads, columns or experts of {idle[0].name}{more}"

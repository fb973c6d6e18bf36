"""A draft model for speculative decoding: what it must share with the main one, and where it may run."""

import json
from dataclasses import replace

from qplan.data.plan import Search
from qplan.data.saved import DRAFT_FOLDER
from qplan.data.target import Limits, Target
from qplan.errors import QplanError
from qplan.passes.tasks import CausalLM, Task
from qplan.runtime.format.manifest import Manifest
from qplan.runtime.format.phases import ENCODE


def paired(model: Task, draft: Task, max_context: int | None, tokenizers_read: bool) -> Task:
    """The draft, with the main model's tokenizer if it has none, so that both calibrate on the same text.

    A plan reads only configs, so it cannot compare tokens.
    """
    for each in (model, draft):
        if not each.generates:
            raise QplanError(
                f"{each.place}: it does not generate text, and --draft joins two decoders; drop it"
            )
        if ENCODE in each.phases:
            raise QplanError(
                f"{each.place}: it is an encoder-decoder, and --draft joins two decoders; drop it"
            )
    assert isinstance(model, CausalLM) and isinstance(draft, CausalLM)
    cure = f"choose a draft with the tokenizer of {model.place}"
    texts = (model.tokenizer_json, draft.tokenizer_json)
    # Sizes of one family share a tokenizer, and may pad their tables differently.
    if draft.vocabulary != model.vocabulary and tokenizers_read and not all(texts):
        raise QplanError(
            f"{draft.place}: it has {draft.vocabulary} tokens, the main model has"
            f" {model.vocabulary}, and one of them has no tokenizer to compare; {cure}"
        )
    if texts[0] and texts[1] and _tokens(texts[0]) != _tokens(texts[1]):
        raise QplanError(f"{draft.place}: its token ids stand for other text than the main model's; {cure}")
    if (positions := draft.max_positions) and max_context and positions < max_context:
        raise QplanError(
            f"{draft.place}: it has {positions} positions, and the context is {max_context};"
            f" set workload.max_context to {positions}, or choose another draft"
        )
    return replace(draft, tokenizer_json=texts[1] or texts[0])


def named_in(contents: Manifest) -> Manifest:
    assert contents.decoder
    return replace(contents, decoder=replace(contents.decoder, draft=DRAFT_FOLDER, speculation=True))


def _tokens(tokenizer_json: str) -> object:
    """Without added tokens: a chat model renames some, and its base model can still draft for it."""
    data = json.loads(tokenizer_json)
    vocabulary, added = data["model"]["vocab"], {token["content"] for token in data.get("added_tokens", ())}
    if not isinstance(vocabulary, dict):  # a list of pieces with their scores
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return {piece: index for piece, index in vocabulary.items() if piece not in added}


def target_for(target: Target) -> Target:
    """The draft's target: the devices in the runner's own process, each with its decode engine alone.

    It has no limits, since those are on the main model's answers, which a draft does not change.
    """
    devices = {
        name: replace(device, prefill=None, handover_s=0.0, sensor=None)
        for name, device in target.devices.items()
        if device.host is None
    }
    if not devices:
        raise QplanError(
            f"{target.place('devices')}: a draft runs beside the runner, and every device is on a host;"
            " add one with no `host`, or drop --draft"
        )
    return replace(target, devices=devices, limits=Limits(), survive_failures=0)


def search_for(search: Search, target: Target) -> Search:
    """A pin's layer counts are the main model's, so the draft goes whole on the pin's first device."""
    pinned = search.pins.get("decode") or search.pins.get("split")
    first = pinned.devices[0] if pinned else None
    remote = first and first in target.devices and target.devices[first].host
    return Search(None if remote else first, seed=search.seed)

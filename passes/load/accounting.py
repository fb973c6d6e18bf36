"""Holds a module and its checkpoint to each other: no weight is left random, and no head is dropped."""

import re
from typing import Any

import torch

from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight
from qplan.passes.load import towers
from qplan.passes.load.pretrained import Report

_FOR_TRAINING = "num_batches_tracked|masked_spec_embed"  # nothing reads these in eval mode
# What a checkpoint may hold that has no part in the answer of the class that its config names.
_HARMLESS = (
    # Buffers that earlier releases saved, and that are now computed.
    r"position_ids|token_type_ids|(original_)?inv_freq|(cos|sin)_cached|relative_position_index|causal_mask",
    r"(attn|attention)\.(masked_)?bias|embed_positions\.(_float_tensor|weights)|(en|de)coder\.version",
    rf"{_FOR_TRAINING}|mask_token",
    # The heads of self-supervised pre-training, and the pooler that only they read.
    r"(cls\.(predictions|seq_relationship)|(lm_|mask_|discriminator_|generator_)?predictions)\..*",
    r"(pooler|sop_classifier|vocab_(transform|layer_norm|projector)|project_(q|hid))\..*",
    r"lm_head\.(dense|layer_norm|decoder)\..*|lm_head\.bias|quantizer\.(codevectors|weight_proj\..*)",
)
_IS_HARMLESS = re.compile(rf"(.*\.)?({'|'.join(_HARMLESS)})")
_LANGUAGE_HEAD = re.compile(r"(lm_head|embed_out|head|decoder)\..*|final_logits_bias")


def check_unused(module: Any, report: Report, place: str, text_only: bool, other_head: bool) -> None:
    """Refuses a checkpoint with weights that the module would drop.

    `other_head`: the model's own files put another head in the place of the language model's.
    """
    unused = [
        name
        for name in sorted(report["unexpected_keys"])
        if not _IS_HARMLESS.fullmatch(name)
        and not (other_head and _LANGUAGE_HEAD.fullmatch(name))
        and not (text_only and towers.is_tower_weight(name))
    ]
    if not unused:
        return
    cure = (
        "name the class that has them under `architectures` in its config.json (with --trust, if it is the"
        " model's own code), or save the checkpoint without them if they are left over"
    )
    if all(map(towers.is_tower_weight, unused)):
        cure = towers.CURE
    raise QplanError(
        f"{place}: {type(module).__name__} has no use for {len(unused)} of the checkpoint's weights, such as"
        f" {unused[0]}, so a bundle would be only a part of the model; {cure}"
    )


def mark_unfilled(module: Any, report: Report) -> None:
    """Sets to NaN what the checkpoint did not fill, so that it shows whatever an adapter then replaces."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in _unfilled(report) & parameters.keys():
        parameters[name].data.fill_(torch.nan)


def still_unfilled(module: Any, report: Report) -> Report:
    """The report, less what adapters have filled since `mark_unfilled`."""
    if not (unfilled := _unfilled(report)):
        return report
    parameters = dict(module.named_parameters(remove_duplicate=False))
    marked = {name for name, x in parameters.items() if not isinstance(x, LazyWeight) and x.isnan().any()}
    left = marked | (unfilled - parameters.keys())
    mismatched = [entry for entry in report["mismatched_keys"] if entry[0] in left]
    return {**report, "missing_keys": left, "mismatched_keys": mismatched}


def check_filled(module: Any, report: Report, place: str, unread: tuple[str, ...] = ()) -> None:
    """Refuses a module with weights left random, but for those whose names begin with one of `unread`."""
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise QplanError(
            f"{place}: {name} is {list(stored)} in the checkpoint, and config.json makes it {list(wanted)};"
            " give the config that was saved with these weights"
        )
    read = (name for name in report["missing_keys"] if not name.startswith(unread))
    if missing := sorted(name for name in read if not re.fullmatch(rf"(.*\.)?({_FOR_TRAINING})", name)):
        raise QplanError(
            f"{place}: the checkpoint lacks {len(missing)} of {type(module).__name__}'s weights,"
            f" such as {missing[0]},"
            " which would be left random; correct `architectures` or the sizes in its config.json"
        )


def _unfilled(report: Report) -> set[str]:
    return {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}

"""Loads the multi-token prediction (MTP) head that a checkpoint has beside its decoder."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.load.files import weight_files
from qplan.passes.load.lazy_checkpoint import opened
from qplan.passes.load.pretrained import hollow_module
from qplan.passes.model import is_pretrained_model
from qplan.passes.quiet import quiet
from qplan.passes.tasks import CausalLM, MtpHead, Task
from qplan.runtime.format.phases import ENCODE

_COUNTS = ("num_mtp_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers")  # in a config
_CURE = "drop --draft mtp, or name a draft model"


def has_head(model: Task) -> bool:
    """Whether its config says so. A fine-tuned checkpoint may have dropped the weights."""
    if not (isinstance(model, CausalLM) and is_pretrained_model(model.module)) or ENCODE in model.phases:
        return False
    config = model.module.config.get_text_config()
    return any(getattr(config, key, None) for key in _COUNTS)


def load_head(model: Task, weights: bool) -> MtpHead:
    """The first of its MTP layers, which drafts any number of tokens from its own hidden states."""
    from transformers.modeling_layers import MtpLayer, MtpModel

    if not has_head(model):
        raise QplanError(f"{model.place}: its config names no multi-token prediction head; {_CURE}")
    assert isinstance(model, CausalLM)
    main = model.module
    try:
        with quiet(), _one_mtp_layer(main.config.get_text_config()):
            if weights:
                _check_files(model, MtpModel.get_mtp_weights_regex(main).search)
                head = MtpModel.from_pretrained(main)
            else:
                head = hollow_module(functools.partial(MtpModel, main, 1), main.config)
    except QplanError:
        raise
    except Exception as error:
        raise_if_exhausted(error, model.place)
        raise QplanError(
            f"{model.place}: transformers cannot load its MTP head: {first_line(error)}; {_CURE}"
        ) from error
    if not isinstance(head.layers[0], MtpLayer):
        raise QplanError(f"{model.place}: its MTP head reads several residual streams; {_CURE}")
    return MtpHead.of(model, head.eval())


@contextlib.contextmanager
def _one_mtp_layer(config: Any) -> Iterator[None]:
    """Where a config does not say, that layer has full attention, and the last block's feed-forward."""
    stated = {key: getattr(config, key, None) for key in ("mtp_layer_types", "mtp_mlp_layer_types")}
    settings: dict[str, Any] = {
        "num_mtp_layers": 1,
        "mtp_layer_types": (stated["mtp_layer_types"] or ["full_attention"])[:1],
        "mtp_mlp_layer_types": (stated["mtp_mlp_layer_types"] or [])[:1]
        or getattr(config, "mlp_layer_types", [])[-1:],
    }
    with mock.patch.multiple(config, create=True, **settings):
        yield


def _check_files(model: Task, is_own: Any) -> None:
    """Raises unless the checkpoint holds the head in floats. transformers would drop a quantiser's scales."""
    source, kinds = model.module.config.name_or_path, set()
    files = weight_files(source) if source and not Path(source).is_file() else []
    for name in (name for name in files if name.endswith(".safetensors")):
        with opened(Path(name)) as file:
            kinds |= {file.get_slice(key).get_dtype() for key in filter(is_own, file.keys())}
    if not kinds:
        raise QplanError(f"{model.place}: no safetensors file of it holds an MTP head's weights; {_CURE}")
    if other := kinds - {"F32", "F16", "BF16"}:
        raise QplanError(
            f"{model.place}: its MTP head is quantised ({min(other)}); compile the original, or {_CURE}"
        )

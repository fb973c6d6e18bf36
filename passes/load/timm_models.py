"""What a timm model needs beyond other Hugging Face models: its classifier's class, and its input's size."""

from collections.abc import Mapping
from typing import Any

from qplan.errors import QplanError, first_line


def is_timm(config: Any) -> bool:
    return config.model_type == "timm_wrapper"


def check_installed(settings: Mapping[str, Any] | None, place: str) -> None:
    """Raises for a timm model without timm, as transformers cannot even read its config's `settings`."""
    if "pretrained_cfg" not in (settings or {}):
        return
    try:
        import timm  # noqa: F401
    except Exception as error:  # a torchvision for another torch raises a RuntimeError
        raise QplanError(
            f"{place}: it is a timm model, and timm cannot be imported ({first_line(error)});"
            " run `pip install timm`, with the torchvision that matches your torch"
        ) from error


def model_class(config: Any) -> Any:
    """Its class, which its config does not name. transformers' default would have no classifier."""
    import transformers

    return transformers.AutoModelForImageClassification if config.num_labels else transformers.AutoModel


def input_size(config: Any) -> tuple[int, ...] | None:
    """Channels, height and width."""
    return tuple((getattr(config, "pretrained_cfg", None) or {}).get("input_size") or ()) or None

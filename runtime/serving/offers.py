"""What the server offers for one bundle: which service runs it, behind which routes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from starlette.routing import Route

from ..bundle import Bundle
from ..engines.deferred import DeferredEngine
from ..errors import BundleError, require
from . import embeddings, kserve, openai
from .generations import Generations
from .inferences import Inferences
from .service import Service
from .settings import ServerSettings

_TEXT_BODY_BYTES, _MOST_DEFAULT_BODY_BYTES = 2**20, 2**26
_TEXTS_BODY_BYTES = 2**23  # a text encoder takes many at once
_AUDIO_BODY_BYTES = 2**29  # it goes to a temporary file
_IMAGES_BODY_BYTES = 2**25  # a few photographs, in base64


@dataclass(frozen=True)
class Offer:
    service: Service
    routes: Sequence[Route]  # each bound to the service


@contextlib.contextmanager
def offer_of(bundle: Bundle, name: str, settings: ServerSettings) -> Iterator[Offer]:
    """Loads the bundle's stages."""
    most, energy = settings.max_body_bytes, bundle.energy(settings.meter)
    if not bundle.task.generates:
        least = _TEXTS_BODY_BYTES if bundle.manifest.text else _TEXT_BODY_BYTES
        usual = min(least + kserve.largest_body_bytes(bundle.manifest), _MOST_DEFAULT_BODY_BYTES)
        inferences = Inferences(bundle, name, settings.queue, most or usual, energy)
        yield Offer(
            inferences, [*kserve.routes(inferences), *embeddings.routes(inferences, settings.truncate)]
        )
        return
    task = bundle.language_model
    _ = task.tokenizer  # every file is read by the time that it serves
    usual = _AUDIO_BODY_BYTES if task.takes_audio else _TEXT_BODY_BYTES
    if bundle.manifest.vision:
        usual = _IMAGES_BODY_BYTES
        require("PIL.Image")
        for engine in bundle.pipeline.engines:
            if isinstance(engine, DeferredEngine):
                engine.loaded()
    with contextlib.closing(
        Generations(bundle, name, settings.queue, most or usual, energy, settings.reuse)
    ) as service:
        routes = openai.routes(service) if task.takes_text else []
        if task.takes_audio:
            for package in ("python_multipart", "soundfile", "soxr"):
                require(package)
            from . import transcriptions

            routes += transcriptions.routes(service)
        yield Offer(service, routes)


def check_servable(bundle: Bundle, name: str) -> None:
    """It loads nothing, so that one bundle is refused before the others have loaded."""
    if not bundle.task.generates:
        if "/" in name:
            raise BundleError(f"the name {name} goes into a URL's path; leave out the /")
    elif not (bundle.language_model.takes_text or bundle.language_model.takes_audio):
        raise BundleError(
            f"{bundle.folder}: OpenAI's API has no route for a model that takes neither text nor sound;"
            " use `generate --input`, or `import run` in your own server"
        )

"""The commands that run a loaded bundle, other than `generate`."""

import argparse
import dataclasses
import json

from ..bundle import Bundle
from ..errors import BundleError, require
from . import files

SERVED_SLOTS = 8


def infer(bundle: Bundle, arguments: argparse.Namespace) -> None:
    sources, read = (
        arguments.input or arguments.image,
        bundle.preprocess if arguments.image else files.read_arrays,
    )
    paths = files.destinations(sources, arguments.output, ".npz" if arguments.image else "")
    results = bundle.infer_many(map(read, sources), 1 if len(paths) == 1 else None)
    for source, path in zip(sources, paths, strict=True):
        with files.writing(path) as file:
            try:
                files.write_arrays(file, next(results))
            except BundleError as error:
                if len(paths) > 1 and str(source) not in str(error):
                    error.args = (f"{source}: {error}",)
                raise


def classify(bundle: Bundle, arguments: argparse.Namespace) -> None:
    from .. import images

    labels, paths = images.labels_of(bundle.folder, bundle.manifest), images.files_in(arguments.images)
    for path, outputs in zip(paths, bundle.infer_many(map(bundle.preprocess, paths)), strict=True):
        guesses = images.best(outputs, labels, arguments.top)
        if arguments.json:
            line = json.dumps({"image": str(path), "classes": [*map(dataclasses.asdict, guesses)]})
        else:
            line = f"{path}: {', '.join(map(str, guesses))}"
        files.show("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n")


def bench(bundle: Bundle, arguments: argparse.Namespace) -> None:
    from ..bench import bench as measure
    from ..bench import describe

    result = measure(bundle, arguments.prompt_tokens, arguments.new_tokens, arguments.runs, arguments.slots)
    if arguments.json:
        print(json.dumps(result))
        return
    total = f", in total over {result['batch']} requests at once" if result["batch"] > 1 else ""
    print(f"measured on {', '.join(result['devices'])}, median of {result['runs']}{total}:")
    if bundle.manifest.decoder:
        print(
            f"  prefill  {result['prefill_tokens_per_s']:9.1f} tokens/s  ({result['prompt_tokens']} tokens)"
        )
        print(f"  decode   {result['decode_tokens_per_s']:9.1f} tokens/s  ({result['new_tokens']} tokens)")
    else:
        print(f"  {result['latency_s'] * 1e3:.3f} ms for a call alone, {result['items_per_s']:.1f} items/s")
    for line in describe(result):
        print(line)


def serve(bundle: Bundle, arguments: argparse.Namespace) -> None:
    if bundle.manifest.encoder:
        raise BundleError(
            "`serve` does not take an encoder-decoder; use `generate`, or `import run` in your server"
        )
    for package in ("starlette", "uvicorn", "prometheus_client"):
        require(package)
    from ..serving import server

    name = arguments.name or server.name_of(bundle.folder)
    if "/" in name and not bundle.manifest.decoder:
        raise BundleError(f"--name {name}: it goes into a URL's path; leave out the /")
    planned = bundle.manifest.overlap
    default = (planned if planned > 1 else SERVED_SLOTS) * bundle.links.replicas
    slots = (arguments.slots or default) if bundle.manifest.decoder else 1
    settings = server.Settings(
        name, arguments.api_key, arguments.queue, arguments.max_body, arguments.reuse, arguments.meter
    )
    with Bundle(bundle.folder, slots, bundle.links) as served:
        server.serve(served, arguments.host, arguments.port, settings)


def check(bundle: Bundle, _: argparse.Namespace) -> None:
    from ..check import check as findings

    for line in findings(bundle):
        print(f"ok: {line}", flush=True)

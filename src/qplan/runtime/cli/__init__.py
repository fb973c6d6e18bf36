"""The command line of a bundle's `run.py`. For a quick start, a command imports what only it needs."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle import MOST_SLOTS, Bundle, Prompt
from ..errors import BundleError, require
from ..generation.answer import Completion
from ..generation.sampling import Sampling
from ..inputs import Speech
from . import best_of, files, hosts

_SERVED_SLOTS = 8


def main(folder: Path, argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that files and links are closed
    try:
        if arguments.on_folder:
            _log_events()
            arguments.on_folder(folder, arguments)
            return 0
        with Bundle(folder, arguments.slots, hosts.links_of(arguments)) as bundle:
            if bundle.manifest.deployment:
                _log_events()
            arguments.command(bundle, arguments)
    except BundleError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as when piped into `head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0


def _log_events() -> None:
    import logging

    handler, log = logging.StreamHandler(), logging.getLogger("qplan")
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs the model in this bundle.")
    parser.set_defaults(slots=None, on_folder=None)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("generate", help="continue a prompt, streaming the new text")
    command.set_defaults(command=_generate)
    prompt = command.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    prompt.add_argument("--ids", action="append", type=_ids, metavar="1,2,3", help="a prompt as token ids")
    prompt.add_argument("--audio", action="append", type=Path, metavar="FILE.wav", help="for a speech model")
    prompt.add_argument(
        "--input", action="append", type=Path, metavar="IN.npz", help="an encoder's input, ready made"
    )
    command.add_argument("--language", help="of the speech, such as en or french; default: detected")
    command.add_argument("--task", help="for a speech model: transcribe or translate")
    command.add_argument("--samples", type=_positive, default=1, metavar="N", help="answers for each prompt")
    command.add_argument(
        "--slots", type=_positive, metavar="N", help=f"most answers at once; default: {MOST_SLOTS}"
    )
    command.add_argument("--chat", action="store_true", help="put the prompt into the model's chat template")
    command.add_argument("--system", metavar="TEXT", help="a system message, with --chat")
    command.add_argument(
        "--max-new-tokens",
        type=_positive,
        metavar="N",
        help="default: the generation config's, or the workload's new_tokens",
    )
    command.add_argument(
        "--temperature", type=float, metavar="T", help="default: 0, which is greedy; 0.7 with --best-of"
    )
    command.add_argument("--top-k", type=int, metavar="K", help="default: the generation config's, or 0")
    command.add_argument("--top-p", type=float, metavar="P", help="default: the generation config's, or 1")
    command.add_argument(
        "--no-generation-config", action="store_true", help="leave out the model's penalties, cuts and stops"
    )
    command.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    command.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this text; repeatable"
    )
    command.add_argument("--ignore-eos", action="store_true", help="go on past an end-of-sequence token")
    command.add_argument(
        "--speculation",
        action=argparse.BooleanOptionalAction,
        help="draft tokens; default: on with a draft model, or where it cannot change the output",
    )
    command.add_argument("--logits", type=Path, metavar="FILE.npy", help="save one row for each new token")
    command.add_argument("--json", action="store_true", help="print one JSON object instead of streaming")

    best_of.add_options(command, _positive)

    command = commands.add_parser("infer", help="run the model on arrays or images")
    command.set_defaults(command=_infer)
    given = command.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--input", nargs="+", type=Path, metavar="IN.npz", help="named as forward's parameters"
    )
    given.add_argument("--image", nargs="+", type=Path, metavar="FILE", help="prepared as compiled")
    command.add_argument(
        "--output", required=True, type=Path, metavar="OUT.npz", help="a folder, for several inputs"
    )

    command = commands.add_parser("classify", help="name what images show")
    command.set_defaults(command=_classify)
    command.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="a file, or a folder of them")
    command.add_argument("--top", type=_positive, default=1, metavar="K", help="classes for each; default: 1")
    command.add_argument("--json", action="store_true", help="print one JSON object for each image")

    command = commands.add_parser("bench", help="measure its speed here")
    command.set_defaults(command=_bench)
    command.add_argument("--prompt-tokens", type=_positive, metavar="N")
    command.add_argument("--new-tokens", type=_positive, metavar="N")
    command.add_argument(
        "--batch", dest="slots", type=_positive, metavar="N", help="requests at once; default: as planned"
    )
    command.add_argument("--runs", type=_positive, default=3, metavar="N")
    command.add_argument("--json", action="store_true")

    command = commands.add_parser("serve", help="answer over HTTP: OpenAI's API, or KServe v2")
    command.set_defaults(command=_serve)
    command.add_argument("--host", default="127.0.0.1", help="any but loopback needs an API key")
    command.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )
    command.add_argument(
        "--api-key", default=os.environ.get("QPLAN_API_KEY"), metavar="KEY", help="default: $QPLAN_API_KEY"
    )
    command.add_argument("--name", help="the model's name in the API; default: the one it was compiled under")
    command.add_argument(
        "--slots",
        type=_positive,
        metavar="N",
        help=f"answers at once; default: as planned, or {_SERVED_SLOTS}",
    )
    command.add_argument(
        "--queue", type=_positive, default=32, metavar="N", help="more that may wait; default: 32"
    )
    command.add_argument("--max-body", type=_positive, metavar="BYTES", help="default: by the model's inputs")
    best_of.add_meter(command)
    command.add_argument(
        "--no-prefix-reuse", dest="reuse", action="store_false", help="read every prompt from its start"
    )

    command = commands.add_parser("check", help="check files, hashes, engines, devices and a known input")
    command.set_defaults(command=_check)

    for command in commands.choices.values():
        hosts.add_link_options(command)
    hosts.add_commands(commands)
    return parser


def _generate(bundle: Bundle, arguments: argparse.Namespace) -> None:
    if (arguments.chat and arguments.prompt is None) or (arguments.system is not None and not arguments.chat):
        raise BundleError("--chat needs --prompt, and --system needs --chat")
    prompts: list[Prompt] = arguments.prompt or arguments.ids
    if prompts is None:
        sources = arguments.audio or map(files.read_arrays, arguments.input)
        prompts = [Speech(source, arguments.language, arguments.task) for source in sources]
    elif arguments.language is not None or arguments.task is not None:
        raise BundleError("--language and --task go with --audio; say it in the prompt instead")
    if arguments.chat:
        system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        prompts = [[*system, {"role": "user", "content": text}] for text in arguments.prompt]
    choice = best_of.settings(arguments)
    temperature = best_of.temperature(arguments)
    options = {
        "max_new_tokens": arguments.max_new_tokens,
        "sampling": Sampling(temperature, arguments.top_k, arguments.top_p, arguments.seed),
        "stop": arguments.stop,
        "ignore_eos": arguments.ignore_eos,
        "generation_config": not arguments.no_generation_config,
        "keep_logits": arguments.logits is not None,
        "speculation": arguments.speculation,
    }
    alone = len(prompts) == arguments.samples == 1
    with files.writing(arguments.logits) if arguments.logits else contextlib.nullcontext() as file:
        reports: list[dict[str, Any]] = []
        if arguments.best_of:
            results, reports = best_of.choose(bundle, prompts, arguments, choice, options)
        elif alone and not arguments.json:
            generation = bundle.stream(prompts[0], **options)
            for piece in generation:
                _show(piece)
            _show("\n")
            results = [generation.result()]
        else:
            results = bundle.generate_batch(prompts, arguments.samples, **options)
        if file:
            np.save(file, np.concatenate([result.logits for result in results if result.logits is not None]))
    places = [(prompt, sample) for prompt in range(len(prompts)) for sample in range(arguments.samples)]
    if arguments.json:
        each = [{"prompt": p, "sample": s, **_fields(r)} for (p, s), r in zip(places, results, strict=True)]
        for fields, report in zip(each, reports, strict=False):
            fields["selection"] = report
        if alone:
            del each[0]["prompt"], each[0]["sample"]
        print(json.dumps(each[0] if alone else {"completions": each}))
    for (prompt, sample), result in zip(places, results, strict=True):
        name = f"prompt {prompt}, sample {sample}"
        if (reports or not alone) and not arguments.json:
            text = ",".join(map(str, result.ids)) if result.text is None else result.text
            _show(f"{text}\n" if alone else f"--- {name}\n{text}\n")
        for note in (*_notes(bundle, result), *(best_of.notes(reports[prompt]) if reports else ())):
            print(f"note: {note}" if alone else f"note: {name}: {note}", file=sys.stderr)
    drafted = any(result.speculation and "draft" in result.speculation.sources for result in results)
    if bundle.decoder.draft and arguments.speculation is not False and not drafted:
        why = (
            f"by its measured times, it was not expected to speed up these {len(results[0].ids)} tokens"
            if alone and not reports
            else "it serves only single answers"
        )
        print(f"note: the draft model did not run: {why}", file=sys.stderr)


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # a board's locale is often ASCII
    sys.stdout.buffer.flush()


def _fields(result: Completion) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(result, logits=None))
    del fields["logits"], fields["logprobs"]
    return fields


def _notes(bundle: Bundle, result: Completion) -> Iterator[str]:
    if result.finish == "context":
        yield f"it stopped because the bundle's context of {bundle.decoder.max_context} is full"
    if report := result.speculation:
        yield (
            f"speculation by {' and '.join(report.sources)}: {report.accepted} of {report.drafted}"
            f" drafted tokens accepted ({report.acceptance:.0%})"
        )


def _infer(bundle: Bundle, arguments: argparse.Namespace) -> None:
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


def _classify(bundle: Bundle, arguments: argparse.Namespace) -> None:
    from .. import images

    labels, paths = images.labels_of(bundle.folder, bundle.manifest), images.files_in(arguments.images)
    for path, outputs in zip(paths, bundle.infer_many(map(bundle.preprocess, paths)), strict=True):
        guesses = images.best(outputs, labels, arguments.top)
        if arguments.json:
            _show(json.dumps({"image": str(path), "classes": [*map(dataclasses.asdict, guesses)]}) + "\n")
        else:
            line = f"{path}: {', '.join(map(str, guesses))}"
            _show("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n")


def _bench(bundle: Bundle, arguments: argparse.Namespace) -> None:
    from ..bench import bench, describe

    result = bench(bundle, arguments.prompt_tokens, arguments.new_tokens, arguments.runs, arguments.slots)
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


def _serve(bundle: Bundle, arguments: argparse.Namespace) -> None:
    if bundle.manifest.encoder:
        raise BundleError(
            "`serve` does not take an encoder-decoder; use `generate`, or `import run` in your server"
        )
    for package in ("starlette", "uvicorn", "prometheus_client"):
        require(package)
    from ..serving.server import Settings, name_of, serve

    name = arguments.name or name_of(bundle.folder)
    if "/" in name and not bundle.manifest.decoder:
        raise BundleError(f"--name {name}: it goes into a URL's path; leave out the /")
    planned = bundle.manifest.overlap
    default = (planned if planned > 1 else _SERVED_SLOTS) * bundle.links.replicas
    slots = (arguments.slots or default) if bundle.manifest.decoder else 1
    settings = Settings(
        name, arguments.api_key, arguments.queue, arguments.max_body, arguments.reuse, arguments.meter
    )
    with Bundle(bundle.folder, slots, bundle.links) as served:
        serve(served, arguments.host, arguments.port, settings)


def _check(bundle: Bundle, _: argparse.Namespace) -> None:
    from ..check import check

    for line in check(bundle):
        print(f"ok: {line}", flush=True)


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError("give whole numbers with commas between them, as in 1,2,3") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number of 1 or more")
    return int(text)

"""The command line of a bundle's `run.py`. For a quick start, a command imports what only it needs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..bundle import Bundle
from ..errors import BundleError
from ..loader import MOST_SLOTS
from . import best_of, generate, hosts, running, serve, texts, transcribe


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
    command.set_defaults(command=generate.generate)
    prompt = command.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    prompt.add_argument("--ids", action="append", type=_ids, metavar="1,2,3", help="a prompt as token ids")
    prompt.add_argument("--audio", action="append", type=Path, metavar="FILE.wav", help="for a speech model")
    prompt.add_argument(
        "--input", action="append", type=Path, metavar="IN.npz", help="an encoder's input, ready made"
    )
    command.add_argument(
        "--image", action="append", default=[], type=Path, metavar="FILE", help="for each prompt; repeatable"
    )
    command.add_argument("--language", help="of the speech, such as en or french; default: detected")
    command.add_argument("--task", help="for a speech model: transcribe or translate")
    command.add_argument("--samples", type=_positive, default=1, metavar="N", help="answers for each prompt")
    command.add_argument(
        "--slots",
        type=_positive,
        metavar="N",
        help=f"sequences at once; default: up to {MOST_SLOTS}, within the planned memory",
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

    generate.add_options(command)
    best_of.add_options(command, _positive)

    command = commands.add_parser("infer", help="run the model on arrays or images")
    command.set_defaults(command=running.infer)
    given = command.add_mutually_exclusive_group(required=True)
    given.add_argument(
        "--input", nargs="+", type=Path, metavar="IN.npz", help="named as forward's parameters"
    )
    given.add_argument("--image", nargs="+", type=Path, metavar="FILE", help="prepared as compiled")
    command.add_argument(
        "--output", required=True, type=Path, metavar="OUT.npz", help="a folder, for several inputs"
    )
    command.add_argument("--allow-non-finite", action="store_true", help="write NaN and infinity too")

    command = commands.add_parser("classify", help="name what images show")
    command.set_defaults(command=running.classify)
    command.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="a file, or a folder of them")
    command.add_argument("--top", type=_positive, default=1, metavar="K", help="classes for each; default: 1")
    command.add_argument("--json", action="store_true", help="print one JSON object for each image")

    texts.add_commands(commands, _positive)

    transcribe.add_command(commands)

    command = commands.add_parser("bench", help="measure its speed here")
    command.set_defaults(command=running.bench)
    command.add_argument("--prompt-tokens", type=_positive, metavar="N")
    command.add_argument("--new-tokens", type=_positive, metavar="N")
    command.add_argument(
        "--batch", dest="slots", type=_positive, metavar="N", help="requests at once; default: as planned"
    )
    command.add_argument("--runs", type=_positive, default=3, metavar="N")
    command.add_argument("--json", action="store_true")

    command = commands.add_parser("serve", help="answer over HTTP: OpenAI's API, or KServe v2")
    command.set_defaults(command=serve.serve)
    command.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="[NAME=]BUNDLE",
        help="serve this bundle too, for requests that give its name as `model`; repeatable",
    )
    command.add_argument("--host", default="127.0.0.1", help="any but loopback needs an API key")
    command.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )
    command.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help="repeatable; default: $QPLAN_API_KEY"
    )
    command.add_argument("--api-key-file", type=Path, metavar="FILE", help="more keys, one a line")
    command.add_argument(
        "--tls-cert", type=Path, metavar="FILE.pem", help="serve HTTPS with this certificate"
    )
    command.add_argument("--tls-key", type=Path, metavar="FILE.pem", help="its key, if that is another file")
    command.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from this origin call the server, such as https://app.example; repeatable",
    )
    command.add_argument("--name", help="the model's name in the API; default: the one it was compiled under")
    command.add_argument(
        "--slots",
        type=_positive,
        metavar="N",
        help=f"sequences at once; default: up to {serve.SERVED_SLOTS}, within the planned memory",
    )
    command.add_argument(
        "--queue", type=_positive, default=32, metavar="N", help="more that may wait; default: 32"
    )
    command.add_argument("--max-body", type=_positive, metavar="BYTES", help="default: by the model's inputs")
    command.add_argument(
        "--truncate",
        action="store_true",
        help="cut texts that are too long to embed or rerank, and say which",
    )
    best_of.add_meter(command)
    command.add_argument(
        "--no-prefix-reuse", dest="reuse", action="store_false", help="read every prompt from its start"
    )

    command = commands.add_parser("check", help="check files, hashes, engines, devices and a known input")
    command.set_defaults(command=running.check)

    for command in commands.choices.values():
        hosts.add_link_options(command)
    hosts.add_commands(commands)
    return parser


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError("give whole numbers with commas between them, as in 1,2,3") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number of 1 or more")
    return int(text)

"""The command `generate`."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle import Bundle
from ..errors import BundleError
from ..generation.sequence import GRAMMAR_FAILED, Completion
from ..inputs.feeds import Speech
from ..sampling_params import Sampling
from ..tasks.causal_lm import Prompt
from . import best_of, files


def add_options(command: argparse.ArgumentParser) -> None:
    """Those that shape each token's choice, beyond the temperature and the cuts."""
    command.add_argument("--min-p", type=float, metavar="P", help="default: the generation config's, or 0")
    for name, how in (("presence", "once"), ("frequency", "for each use")):
        meaning = f"taken {how} from the logit of a token that the answer has used; -2 to 2"
        command.add_argument(f"--{name}-penalty", type=float, default=0.0, metavar="X", help=meaning)
    command.add_argument(
        "--repetition-penalty", type=float, metavar="X", help="default: the generation config's, or 1"
    )
    command.add_argument(
        "--logit-bias",
        action="append",
        type=_bias,
        default=[],
        metavar="ID=BIAS",
        help="added to a token's logit; -100 bans it; repeatable",
    )
    command.add_argument("--json-schema", type=Path, metavar="FILE", help="the answer must fit this schema")


def generate(bundle: Bundle, arguments: argparse.Namespace) -> None:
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
    sampling = Sampling(
        best_of.temperature(arguments),
        arguments.top_k,
        arguments.top_p,
        arguments.seed,
        arguments.min_p,
        arguments.presence_penalty,
        arguments.frequency_penalty,
        arguments.repetition_penalty,
        dict(arguments.logit_bias),
    )
    options = {
        "images": arguments.image,
        "max_new_tokens": arguments.max_new_tokens,
        "sampling": sampling,
        "stop": arguments.stop,
        "ignore_eos": arguments.ignore_eos,
        "generation_config": not arguments.no_generation_config,
        "keep_logits": arguments.logits is not None,
        "speculation": arguments.speculation,
    }
    read = [*(arguments.audio or arguments.input or ()), *arguments.image]
    if arguments.json_schema:
        read.append(arguments.json_schema)
        options["json_schema"] = _read_schema(arguments.json_schema)
        # The usual limit is a chat's first few lines, and half of a JSON value is of no use.
        options["max_new_tokens"] = arguments.max_new_tokens or bundle.decoder.max_context
    if arguments.logits:
        files.check_apart([arguments.logits], read, bundle)
    alone = len(prompts) == arguments.samples == 1
    with files.writing(arguments.logits) if arguments.logits else contextlib.nullcontext() as file:
        reports: list[dict[str, Any]] = []
        if arguments.best_of:
            results, reports = best_of.choose(bundle, prompts, arguments, choice, options)
        elif alone and not arguments.json:
            generation = bundle.stream(prompts[0], **options)
            for piece in generation:
                files.show(piece)
            files.show("\n")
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
            files.show(f"{text}\n" if alone else f"--- {name}\n{text}\n")
        notes = _notes(bundle, result, "json_schema" in options)
        for note in (*notes, *(best_of.notes(reports[prompt]) if reports else ())):
            print(f"note: {note}" if alone else f"note: {name}: {note}", file=sys.stderr)
    drafted = any(result.speculation and "draft" in result.speculation.sources for result in results)
    if bundle.decoder.draft and arguments.speculation is not False and not drafted:
        why = (
            f"by its measured times, it was not expected to speed up these {len(results[0].ids)} tokens"
            if alone and not reports
            else "it serves only single answers"
        )
        print(f"note: the draft model did not run: {why}", file=sys.stderr)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError("give a token id and a number, as in 42=-100") from None


def _read_schema(path: Path) -> Any:
    from ..generation.grammar.schema import MOST_BYTES, checked

    try:
        with path.open("rb") as file:
            text = file.read(16 * MOST_BYTES + 1)  # indentation does not count
        if len(text) > 16 * MOST_BYTES:
            raise BundleError(f"the JSON schema is too large; it may have {MOST_BYTES} bytes")
        checked(schema := json.loads(text))
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror}; give --json-schema a file that holds one") from None
    except ValueError as error:
        raise BundleError(f"{path}: it is not valid JSON: {error}") from None
    except RecursionError:
        raise BundleError(f"{path}: it is nested too deep; move parts into `$defs`") from None
    except BundleError as error:
        raise BundleError(f"{path}: {error}") from None
    return schema


def _fields(result: Completion) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(result, logits=None))
    del fields["logits"], fields["logprobs"], fields["prompt_logprobs"]
    return fields


def _notes(bundle: Bundle, result: Completion, constrained: bool) -> Iterator[str]:
    if result.finish == "grammar":
        yield GRAMMAR_FAILED
    if constrained and result.finish != "eos":
        yield f"the answer is unfinished ({result.finish}), so it does not fit the schema"
    if result.finish == "context":
        yield f"it stopped because the bundle's context of {bundle.decoder.max_context} is full"
    if report := result.speculation:
        yield (
            f"speculation by {' and '.join(report.sources)}: {report.accepted} of {report.drafted}"
            f" drafted tokens accepted ({report.acceptance:.0%})"
        )

"""A vision-language bundle on your images, as Markdown tables.

`match` compares its greedy tokens with transformers', through `run.py generate` and through OpenAI's client,
and fails if they differ. `race` times a process that answers with one token, beside llama.cpp's.
"""

import argparse
import base64
import hashlib
import json
import mimetypes
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import exports
import peers
from models import Model
from PIL import Image
from shell import THREADS, run, serving

QUESTION = "Describe this image."
# By a bundle's weights, the nearest formats of llama.cpp's decoder and tower.
PEER_FORMATS = {
    "fp32": ("F16", "f16"),
    "fp16": ("F16", "f16"),
    "int8": ("Q8_0", "q8_0"),
    "int4": ("Q4_0", "q8_0"),
}


def reference(model: Model, image: Path, tokens: int) -> dict[str, Any]:
    """transformers' answer at fp32, which the work folder keeps."""

    def make(path: Path) -> None:
        import transformers

        processor = transformers.AutoProcessor.from_pretrained(model.source, backend="pil")
        module = transformers.AutoModelForImageTextToText.from_pretrained(model.source, dtype="float32")
        content = [{"type": "image", "path": str(image)}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        length = inputs["input_ids"].shape[1]
        ids = module.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, length:].tolist()
        text = processor.decode(ids, skip_special_tokens=True)
        path.write_text(json.dumps({"prompt_tokens": length, "ids": ids, "text": text}))

    key = hashlib.sha256(f"{QUESTION} {tokens}".encode() + image.read_bytes()).hexdigest()[:16]
    return json.loads(model.made(f"answer-{key}.json", make).read_text())


def generate(bundle: Path, image: Path, tokens: int) -> list[object]:
    options = ["--image", image, "--prompt", QUESTION, "--max-new-tokens", tokens, "--json"]
    return [sys.executable, bundle / "run.py", "generate", *options]


def by_client(port: int, image: Path, tokens: int) -> dict[str, Any]:
    import openai

    url = f"data:{mimetypes.guess_type(image)[0]};base64,{base64.b64encode(image.read_bytes()).decode()}"
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=None)
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    reply = client.chat.completions.create(
        model="vision", messages=[{"role": "user", "content": content}], max_tokens=tokens, temperature=0
    )
    return reply.usage.model_dump() | {"text": reply.choices[0].message.content}


def match(model: Model, bundles: list[Path], images: list[Path], arguments: argparse.Namespace) -> bool:
    tokens, all_same = arguments.tokens, True
    print(
        "| bundle | image | prompt tokens | new tokens | `generate` | client | answer |\n" + "|---" * 7 + "|"
    )
    for bundle in bundles:
        with serving(sys.executable, bundle / "run.py", "serve", "--name", "vision") as (port, _):
            for image in images:
                due = reference(model, image, tokens)
                own, sent = json.loads(run(*generate(bundle, image, tokens))), by_client(port, image, tokens)
                counts = due["prompt_tokens"], len(due["ids"])
                same = (
                    own["ids"] == due["ids"],
                    (sent["prompt_tokens"], sent["completion_tokens"], sent["text"].strip())
                    == (*counts, due["text"].strip()),
                )
                all_same &= all(same)
                words = ("same" if each else "DIFFERS" for each in same)
                _row(bundle.name, _size(image), *counts, *words, json.dumps(own["text"]))
    return all_same


def projector(model: Model, kind: str) -> Path:
    """llama.cpp's file for the tower."""
    converter = peers.llama_source(model.work) / "vendor/llama.cpp/convert_hf_to_gguf.py"
    command = peers.python(model.work), converter, model.source, "--mmproj", "--outtype", kind
    return model.made(f"mmproj-{kind}.gguf", lambda path: run(*command, "--outfile", path))


def race(model: Model, bundles: list[Path], images: list[Path], arguments: argparse.Namespace) -> bool:
    """Each time includes starting and loading, since llama.cpp's program answers once."""
    tool = peers.llama_tool(model.work, "llama-mtmd-cli")
    print("| weights | image | qplan, s | llama.cpp's formats | llama.cpp, s | ratio |\n" + "|---" * 6 + "|")
    for bundle in bundles:
        weights = json.loads((bundle / "manifest.json").read_bytes())["workload"]["weights"]
        decoder, tower = PEER_FORMATS[weights]
        # An importance matrix would change no time.
        files = exports.gguf(Model(model.name, model.work, False), decoder), projector(model, tower)
        run(sys.executable, bundle / "run.py", "check")  # as a first start does
        for image in images if arguments.rounds else ():
            peer = [tool, "-m", files[0], "--mmproj", files[1], "--image", image, "-p", QUESTION]
            peer += ["-n", 1, "-t", THREADS, "--temp", 0, "--no-warmup", "-c", 2048]
            commands = generate(bundle, image, 1), peer
            ours, theirs = zip(*([*map(_seconds, commands)] for _ in range(arguments.rounds)), strict=True)
            ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
            _row(weights, _size(image), _spread(ours), f"{decoder}, {tower}", *map(_spread, (theirs, ratios)))
    return True


def _seconds(command: list[object]) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def _size(image: Path) -> str:
    with Image.open(image) as opened:
        return f"{opened.width}×{opened.height}"


def _spread(values: Any) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["match", "race"])
    parser.add_argument("--bundles", type=Path, nargs="+", required=True)
    parser.add_argument("--images", type=Path, nargs="+", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="the bundles' own")
    parser.add_argument("--work", type=Path, required=True, help="keeps the peers, and what is made for them")
    parser.add_argument("--tokens", type=int, default=32, help="of each answer in `match`")
    parser.add_argument("--rounds", type=int, default=3, help="of `race`; 0 only prepares its files")
    arguments = parser.parse_args()
    model, measure = Model(arguments.model, arguments.work), {"match": match, "race": race}[arguments.what]
    sys.exit(not measure(model, arguments.bundles, arguments.images, arguments))


if __name__ == "__main__":
    main()

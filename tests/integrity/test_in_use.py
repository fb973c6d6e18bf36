"""A bundle whose folder is replaced, deleted or overwritten while it runs."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import THREE_ENGINES, assert_close, before_each, eager, engines_of, run_apart
from installs import amend, copy_over, install, largest, zero_in_place
from servers import served

import qplan
from qplan.build.publish import publishing
from qplan.runtime import Bundle, BundleError, loader
from qplan.runtime.integrity import watch

CHAT = "/v1/chat/completions"
ON_TVM = {"target": THREE_ENGINES, "split": "tvm", "lock": None}


def recompile(folder):
    """As `compile` puts a bundle in place: one with another template, tokenizer, runtime and weights."""
    with publishing(folder) as staging:
        shutil.copytree(folder, staging, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        amend(staging, "chat_template.jinja", b"another")
        for path in (
            staging / "tokenizer.json",
            *staging.glob("runtime/**/*.py"),
            *staging.glob("stages/*/*.bin"),
        ):
            amend(staging, path.relative_to(staging).as_posix(), b"raise SystemExit(99)")


def ask(server, text="Hi", **more):
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "seed": 1, **more}
    status, reply = server.call(CHAT, request)
    assert status == 200, reply
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]


def test_a_compile_into_a_served_folder_changes_nothing(folder, original):
    requests = [{}, {"text": "a</s>b"}, {"best_of": 3}]
    with served(original) as untouched, served(folder) as server:
        recompile(folder)
        assert [ask(server, **each) for each in requests] == [ask(untouched, **each) for each in requests]
        shutil.rmtree(folder)
        assert ask(server) == ask(untouched)
        server.process.terminate()
        assert server.end() == (0, "")


def outlive_the_folder(run):
    import shutil

    model, chat = run.load(), [{"role": "user", "content": "Hi"}]
    first = model.generate(chat, max_new_tokens=4).ids
    shutil.rmtree(run.FOLDER)
    from_late_import = run.importlib.import_module(
        ".generation.best_of.rules", run.runtime.__name__
    ).Rules.__name__
    return first, [each.ids for each in model.generate_batch([chat] * 3, max_new_tokens=4)], from_late_import


def test_a_program_outlives_its_bundles_folder(folder):
    first, batch, name = run_apart(folder, outlive_the_folder)
    assert (batch, name) == ([first] * 3, "Rules")


def test_a_bundle_that_is_replaced_before_it_loads_is_refused(folder):
    bundle = Bundle(folder)
    recompile(folder)
    for prompt in ("Hi", [5, 6]):
        with pytest.raises(BundleError, match="another bundle than the one that was opened"):
            bundle.generate(prompt)


def test_one_that_changes_as_it_loads_is_refused(folder, monkeypatch):
    load = loader.Pipeline
    monkeypatch.setattr(loader, "Pipeline", lambda *given: (load(*given), recompile(folder))[0])
    with pytest.raises(BundleError, match="changed while it was read"):
        Bundle(folder).generate([5, 6])


def test_a_folder_that_is_compiled_again_runs_its_new_code(tmp_path):
    x, first = np.float32([[-2, -1, 1, 2]]), torch.nn.Linear(4, 4)
    models, bundles = [torch.nn.Sequential(first, last) for last in (torch.nn.ReLU(), torch.nn.Tanh())], []
    for model in models:
        bundles.append(qplan.load(qplan.compile(model, x, output=tmp_path / "build", **ON_TVM)))
        for bundle, its_model in zip(bundles, models, strict=False):
            assert_close(next(iter(bundle.infer(input=x).values())), eager(its_model, x)[0])


def test_a_server_survives_its_own_bytes_and_stops_at_others(folder, original):
    with served(folder) as server:
        before = ask(server)
        copy_over(original, folder)
        assert ask(server) == before
        zero_in_place(weights := largest(folder, "stages/tvm/weights/*"))
        status, reply = server.call(CHAT, {"messages": [{"role": "user", "content": "Hi"}]})
        assert status == 503 and "overwritten" in reply["error"]["message"]
        status, log = server.end()
    assert status == 2 and log.startswith(f"error: {weights}: it was overwritten") and log.count("\n") == 1


def test_a_folder_that_was_renamed_in_an_update_is_still_watched(folder, original):
    bundle = Bundle(folder)
    before = bundle.generate([5, 6]).ids
    old = folder.rename(folder.with_name("old"))
    install(original, folder)
    zero_in_place(largest(folder, "stages/tvm/weights/*"))
    assert bundle.generate([5, 6]).ids == before

    copy_over(original, folder)
    zero_in_place(weights := largest(old, "stages/tvm/weights/*"))
    with pytest.raises(BundleError, match=f"old/stages/tvm/weights/{weights.name}: it was overwritten"):
        bundle.generate([5, 6])


@pytest.mark.parametrize(("inotify", "passes"), [(True, 1), (True, 5), (False, 5)])
def test_no_result_comes_from_a_pass_whose_weights_changed(folder, monkeypatch, inotify, passes):
    if not inotify:
        monkeypatch.setattr(watch._libc(), "inotify_init1", lambda _: -1)
    monkeypatch.setattr(watch, "_PERIOD_S", 1e9 if inotify else 0)
    bundle, weights = Bundle(folder), largest(folder, "stages/tvm/weights/*")
    bundle.task.tokenizer = None  # so that each pass gives a piece
    pieces = iter(bundle.stream([5, 6], ignore_eos=True, speculation=False))
    for _ in range(passes):
        next(pieces)
    before_each(monkeypatch, engines_of(bundle)[-1], "step", lambda *_: zero_in_place(weights))
    with pytest.raises(BundleError, match="overwritten"):
        next(pieces)
    with pytest.raises(BundleError, match="overwritten"):
        bundle.infer(input_ids=[[5]])


def in_a_pass(folder, fault):
    code = (
        "import os, run, signal\nmodel = run.load()\nengine = model.pipeline.engines[0]\n"
        f"def step(*given, step=engine.step):\n    {fault}\n    return step(*given)\n"
        "engine.step = step\nprint(model.generate([5, 6]).ids)"
    )
    return subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("engine", ["onnx", "openvino", "tvm"])
def test_weights_that_are_cut_short_in_a_pass_end_the_process_with_a_message(folder, engine):
    done = in_a_pass(
        folder, f"[os.truncate(name, 0) for name in model.manifest.files if '/{engine}/' in name]"
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == done.stderr.count("it was overwritten while in use") == 1


def test_any_other_sigbus_is_left_as_it_was(folder):
    done = in_a_pass(folder, "signal.raise_signal(signal.SIGBUS)")
    assert (done.returncode, done.stderr) == (-signal.SIGBUS, "")


TWO = """
import runpy, sys
from chat import run as chat
from other import run as other
by_path = runpy.run_path("other/run.py")["load"]()
print(*(len(each.generate([5]).devices) for each in (chat.load(), other.load(), by_path)))
for name in ("chat", "other"):
    sys.path.insert(0, name)
    import run
    try:
        print(run.load().folder.name)
    except run.BundleError as error:
        print(error)
"""


def test_two_bundles_in_one_process(original, decoder_bundle, tmp_path):
    install(original, tmp_path / "chat")
    install(decoder_bundle("llama", "ort"), tmp_path / "other")
    done = subprocess.run([sys.executable, "-c", TWO], cwd=tmp_path, capture_output=True, text=True)
    devices, first, second = done.stdout.splitlines()
    assert (devices, first, done.stderr) == ("3 1 1", "chat", "")
    assert f"runpy.run_path('{tmp_path}/other/run.py')" in second


def close_two_and_take_a_signal(run):
    import gc
    import signal

    bundles, taken = [run.load(), run.load()], []
    for bundle in bundles:
        bundle.generate([5], max_new_tokens=1)
    for bundle in bundles:
        bundle.close()
        gc.collect()
    signal.signal(signal.SIGUSR1, lambda number, _: taken.append(number))
    signal.raise_signal(signal.SIGUSR1)
    return taken


def test_a_process_takes_signals_after_closing_openvino_stages_in_any_order(folder):
    assert run_apart(folder, close_two_and_take_a_signal) == [signal.SIGUSR1]

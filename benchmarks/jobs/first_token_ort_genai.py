"""The least that onnxruntime-genai needs to print a first token: `... FOLDER PROMPT THREADS OPTIMISE`."""

import json
import sys

import onnxruntime_genai as og

folder, prompt, threads, optimise = sys.argv[1:]
session = {"intra_op_num_threads": int(threads)}
if optimise == "False":
    session["graph_optimization_level"] = "ORT_DISABLE_ALL"
config = og.Config(folder)
config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
model = og.Model(config)
tokenizer = og.Tokenizer(model)
ids = tokenizer.encode(prompt)
options = og.GeneratorParams(model)
options.set_search_options(do_sample=False, max_length=len(ids) + 1)
generator = og.Generator(model, options)
generator.append_tokens(ids)
generator.generate_next_token()
print(tokenizer.decode(generator.get_next_tokens()), flush=True)

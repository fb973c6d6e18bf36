"""Two of llama.cpp's tools, by the one call of its library that each makes. The programs take long to build.

`quantise SOURCE OUTPUT` makes Q4_0, and `serve HOST:PORT` is an RPC server of one thread.
"""

import ctypes
import os
import sys

import llama_cpp as api

verb, *words = map(os.fsencode, sys.argv[1:])
api.llama_backend_init()
if verb == b"quantise":
    options = api.llama_model_quantize_default_params()
    options.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
    sys.exit(api.llama_model_quantize(*words, ctypes.byref(options)))
ggml = ctypes.CDLL(f"{os.environ['LLAMA_CPP_LIB_PATH']}/libggml.so")
ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
cpu, one = ctypes.c_void_p(ggml.ggml_backend_dev_by_name(b"CPU")), ctypes.c_size_t(1)
ggml.ggml_backend_rpc_start_server(*words, None, one, one, ctypes.byref(cpu))

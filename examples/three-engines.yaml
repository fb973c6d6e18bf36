# This machine's CPU through each back end, to try a split without more hardware: --split ort,ov,tvm
devices:
  ort: {backend: onnx}
  ov: {backend: openvino}
  tvm: {backend: tvm}
workload: {prompt_tokens: 128, new_tokens: 64, max_context: 1024}

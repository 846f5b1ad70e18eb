# A strong Qwen3-VL on a vLLM server on this machine, with no training. docs/reasoner.md says how to start it.
preset: reasoner-small
device: cpu  # the GPUs are the server's
solver:
  model: Qwen/Qwen3-VL-32B-Thinking
  picture_size: 896
  max_tokens: 16384
  temperature: 0.6
  samples: 5
  server:
    url: http://127.0.0.1:8000/v1
    timeout: 1800

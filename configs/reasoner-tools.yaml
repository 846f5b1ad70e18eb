# `reasoner-vllm` with the Python tool, which needs bubblewrap. See docs/servers.md.
preset: reasoner-vllm
solver:
  tools: [python]
  server:
    tool_parser: qwen3_coder
    context: 98304  # max_tokens, and the output and pictures of eight calls at their limits

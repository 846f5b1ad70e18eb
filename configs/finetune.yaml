# Qwen3.5-9B with a LoRA adapter, on GPUs of 40 GB or more.
device: cuda
captions:
  enabled: false
solver:
  kind: finetune
  model: Qwen/Qwen3.5-9B
  picture_size: 640
  max_tokens: 2048  # for solver.mode=reason
train:
  epochs: 2
  batch_size: 8
  global_batch_size: 32
  lora_rate: 1.0e-4
  warmup: 0.05
  gradient_checkpointing: true

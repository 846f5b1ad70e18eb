# SmolVLM-256M with a LoRA adapter, which trains on a CPU.
captions:
  enabled: false
solver:
  kind: finetune
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  picture_size: 320  # 25 tokens, for a third of the arithmetic of its own 512 pixels; at 256 it cannot read digits
train:
  epochs: 3
  batch_size: 8
  global_batch_size: 8
  lora_rate: 4.0e-4
  warmup: 0.05

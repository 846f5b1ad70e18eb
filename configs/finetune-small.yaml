# SmolVLM-256M with a LoRA adapter, which trains on a CPU.
captions:
  enabled: false
solver:
  kind: finetune
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  picture_size: 256  # 16 tokens, for a fifth of the arithmetic of the model's own 512 pixels
  template: "{caption}\n{context}\n{question}\n{options}"  # a trained model needs no instruction
train:
  epochs: 3
  batch_size: 8
  global_batch_size: 8
  lora_rate: 4.0e-4
  warmup: 0.05

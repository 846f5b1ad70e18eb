# SmolVLM-256M on PuzzleVQA's 20 types, tested on pictures that it has not seen. It needs data.path.
preset: finetune-small
data:
  scheme: instance
  unseen_pictures: true
solver:
  mode: reason
  rationales: option
  max_tokens: 16
  template: "{question}\n{options}"  # a trained model needs no instruction, and this saves a sixth of the tokens
  lora_layers: 24
train:
  epochs: 4
  lora_rate: 6.0e-4

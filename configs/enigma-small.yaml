# Enigma-COT for a CPU.
captions:
  enabled: false
sam:
  enabled: false
solver:
  kind: enigma
  picture_size: 112
train:
  epochs: 3
  batch_size: 8
  drop_rate: 0

# A small chat model that runs on a CPU, with no training.
captions:
  enabled: false
sam:
  enabled: false
solver:
  kind: reasoner

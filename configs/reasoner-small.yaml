# A small chat model that runs on a CPU, with no training.
captions:
  enabled: false
solver:
  kind: reasoner
  temperature: 0  # greedy; null takes the model's own
  top_p: 0.95
  batch_size: 64  # on a CPU, a decoding step mostly reads the weights, whatever the batch

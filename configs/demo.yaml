# Every stage on generated practice puzzles, sized for two CPU cores.
shuffle_control: true
data:
  practice: 666  # of each family, which leaves 100 for the test
  roots: [201, 202]
  scheme: instance
  per_root: 192
  crop: false
captions:
  limit: 1
  pairs_tokens: 24
  caption_tokens: 24
sam:
  picture_size: 112
solver:
  parts:
    picture_size: 112
    queries: 2
    qformer_heads: 16
train:
  epochs: 6
  stop_loss: 0.02  # the key model's puzzles take one epoch
  batch_size: 4
  rate: 4.0e-4
  lora_rate: 2.0e-3

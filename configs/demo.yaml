# Every stage on generated practice puzzles, sized for two CPU cores.
shuffle_control: true
data:
  practice: 666  # of each family, which leaves 100 for the test
  roots: [201, 202]
  scheme: instance
  per_root: 320
  crop: false
captions:
  limit: 2
  pairs_tokens: 32
  caption_tokens: 32
sam:
  picture_size: 112
solver:
  parts:
    picture_size: 112
train:
  epochs: 5
  batch_size: 8
  rate: 1.0e-3
  lora_rate: 1.0e-3

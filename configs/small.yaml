# Small pretrained parts that run on a CPU. These are the defaults, so the file sets nothing else.
solver:
  kind: routed

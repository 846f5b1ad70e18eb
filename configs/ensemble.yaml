# Mixes the probabilities of the runs in solver.runs. Each brings its own captions and SAM tokens.
captions:
  enabled: false
sam:
  enabled: false
solver:
  kind: ensemble

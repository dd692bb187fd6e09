# BEST-RQ on a few hours of audio, in about 30 minutes on one core.
# python pretrain_ssl.py --config configs/pretrain-bestrq.yaml --data data/untranscribed --out runs/encoder
objective: bestrq
steps: 6000
batch_seconds: 48
optimizer: muon
lr: 3.0e-3
warmup: 0.05
groups: 8
codes: 256
layer_drop: 0
val_every: 1000

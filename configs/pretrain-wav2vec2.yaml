# wav2vec 2.0 on a few hours of audio, in about 30 minutes on one core.
# python pretrain_ssl.py --config configs/pretrain-wav2vec2.yaml --data data/untranscribed --out runs/encoder
objective: wav2vec2
model: wav2vec2-tiny
steps: 4000
batch_seconds: 32
optimizer: muon
warmup: 0.05
layer_drop: 0
val_every: 500

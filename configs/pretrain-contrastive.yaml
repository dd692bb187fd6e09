# wav2vec 2.0's objective on the Conformer, with a few hours of audio, in about 30 minutes on one core.
# python pretrain_ssl.py --config configs/pretrain-contrastive.yaml --data data/untranscribed --out runs/encoder
objective: wav2vec2
model: conformer-tiny
steps: 6000
batch_seconds: 48
optimizer: muon
lr: 3.0e-3
warmup: 0.05
layer_drop: 0
val_every: 1000

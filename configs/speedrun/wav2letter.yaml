# Wav2Letter with norms and shortcuts, on log-mels.
# python train_ctc.py --config configs/speedrun/wav2letter.yaml --data data/kichwa --out runs/wav2letter
model: wav2letter-residual
sizes: width=144,bands=40
steps: 5200
batch_seconds: 40
optimizer: muon
lr: 1.0e-2
weight_decay: 0.15
warmup: 0.05
dropout: 0.1
speed: 0.25
warp: 0.15
distort: 1
shuffle: 0.7
time_mask: 0.02
channel_mask: 0.05
val_every: 2600
language_model: false # the speedrun decodes greedily

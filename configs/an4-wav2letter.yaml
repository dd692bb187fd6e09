# Wav2Letter with norms and shortcuts, on log-mels, on CMU AN4.
# python train_ctc.py --config configs/an4-wav2letter.yaml --data data/an4 --out runs/an4-wav2letter
model: wav2letter-residual
steps: 2000
batch_seconds: 40
optimizer: muon
lr: 1.0e-2
weight_decay: 0.1
warmup: 0.1
dropout: 0.1
val_every: 500

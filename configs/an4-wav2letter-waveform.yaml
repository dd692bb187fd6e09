# Wav2Letter with norms and shortcuts, on the waveform, on CMU AN4.
# python train_ctc.py --config configs/an4-wav2letter-waveform.yaml --data data/an4 --out runs/an4-wav2letter-waveform
model: wav2letter-residual-waveform
steps: 2000
batch_seconds: 40
optimizer: muon
lr: 1.0e-2
weight_decay: 0.1
warmup: 0.1
dropout: 0.1
val_every: 500

# Wav2Letter on MFCCs, for LibriSpeech. Add --model wav2letter-waveform for the other input.
# NOT TRAINED TO THE END, and so with no figure: see configs/paper/README.md.
# python train_ctc.py --config configs/paper/wav2letter.yaml --data data/libri960 --out runs/wav2letter
model: wav2letter
epochs: 40
batch_seconds: 1730 # 128 clips
optimizer: adadelta
lr: 0.6
weight_decay: 1.0e-5
schedule: plateau
warmup: 0
lr_decay: 0.1
plateau_patience: 11 # torch's patience of 10 acts at the eleventh
best_by: loss
val_epochs: 1
clip: 0
average: clips
precision: fp32
dropout: 0
time_mask: 0
channel_mask: 0
speed: 0
join: 0
ramp: 0

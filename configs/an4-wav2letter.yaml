# A narrow Wav2Letter on MFCCs, on CMU AN4.
# python train_ctc.py --config configs/an4-wav2letter.yaml --data data/an4 --out runs/an4-wav2letter
model: wav2letter-tiny
steps: 3000
batch_seconds: 24
channel_mask: 0

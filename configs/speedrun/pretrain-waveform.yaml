# wav2vec 2.0's objective on two hours of audio, from the waveform.
# python pretrain_ssl.py --config configs/speedrun/pretrain-waveform.yaml --data data/untranscribed --out runs/encoder
objective: wav2vec2
model: conformer-lean-waveform
steps: 6000
batch_seconds: 40
optimizer: muon
lr: 5.0e-3
weight_decay: 0.1
warmup: 0.03
layer_drop: 0
val_every: 2000

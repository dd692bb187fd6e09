# tinyvoice's Conformer, for LibriSpeech.
# NOT TRAINED TO THE END, and so with no figure: see configs/paper/README.md.
# python train_ctc.py --config configs/paper/tinyvoice.yaml --data data/libri960 --out runs/tinyvoice
model: conformer-small
epochs: 200
batch_seconds: 3465 # 256 clips
optimizer: adam
beta2: 0.999
eps: 1.0e-8
lr: 2.0e-3
cycle_momentum: true
warmup: 0.2
weight_decay: 0
clip: 0
average: clips
val_epochs: 1
precision: fp32
dropout: 0.1
time_mask: 0.015 # one mask of under 35 frames
channel_mask: 0.09 # one of under 15 mels
ramp: 0
speed: 0
warp: 0
join: 0
shuffle: 0
distort: 0
intermediate: 0

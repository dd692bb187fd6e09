# MusCaps' attention captioner over musicnn. Add --decoder early or late for its other two LSTMs.
# NOT TRAINED TO THE END, and so with no figure: see configs/paper/README.md.
# python train_caption.py --config configs/paper/muscaps.yaml --data data/songs --out runs/muscaps --glove glove.6B.300d.txt --freeze-words
model: musicnn
decoder: attention
width: 256
min_count: 2
tagging: 0
shift: 0
channel_mask: 0
epochs: 200 # at most: patience ends it
batch_seconds: 265 # 8 clips of 30 seconds
optimizer: adam
beta2: 0.999
eps: 1.0e-8
lr: 1.0e-4
weight_decay: 0
schedule: plateau
warmup: 0
lr_decay: 0.5
plateau_patience: 6 # torch's patience of 5 acts at the sixth
patience: 11
best_by: loss
val_epochs: 1
precision: fp32
clip: 12
dropout: 0.25
beam: 2

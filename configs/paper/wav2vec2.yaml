# Pretraining wav2vec 2.0 base, for LibriSpeech.
# NOT TRAINED TO THE END, and so with no figure: see configs/paper/README.md.
# python pretrain_ssl.py --config configs/paper/wav2vec2.yaml --data data/libri960 --out runs/wav2vec2
objective: wav2vec2
model: wav2vec2-base
steps: 400000
batch_seconds: 6340 # 1.6 hours of audio
crop_seconds: 15.6
beta2: 0.98
eps: 1.0e-6
lr: 5.0e-4
schedule: linear
warmup: 0.08
weight_decay: 0.01
clip: 1
val_epochs: 1
dropout: 0.1
layer_drop: 0.05
mask_prob: 0.65
mask_length: 10
groups: 2
codes: 320
negatives: 100
diversity: 0.1
feature_penalty: 10
feature_gradient: 0.1
temperature: 2
min_temperature: 0.5
temperature_decay: 0.999995

# Fine-tune the top four blocks of released weights on CMU AN4, in about 15 minutes on two cores.
# python train_ctc.py --config configs/an4-finetune.yaml --data data/an4 --out runs/an4-finetune
init: facebook/wav2vec2-base-960h
freeze_layers: 8
steps: 720
batch_seconds: 16
lr: 2.0e-4
warmup: 0.1
time_mask: 0.04
val_every: 120

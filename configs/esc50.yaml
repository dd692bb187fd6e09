# Name everyday sounds, from the lower half of a frozen Whisper. Each clip is one frame: its layers' means and deviations.
# python train_caption.py --config configs/esc50.yaml --data data/esc50 --out runs/esc50
init: openai/whisper-small
layers: 1-6
frame_seconds: 5
steps: 600
batch_seconds: 320
lr: 1.0e-3
dropout: 0.3
val_every: 200

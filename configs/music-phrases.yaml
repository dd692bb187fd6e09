# Short captioned phrases, from scratch, in under 10 minutes on two cores.
# python train_caption.py --config configs/music-phrases.yaml --data data/music-phrases --out runs/music-phrases
steps: 2000
batch_seconds: 48

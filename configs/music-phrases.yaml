# Short captioned phrases, from scratch, in about 10 minutes on a CPU.
# python train_caption.py --config configs/music-phrases.yaml --data data/music-phrases --out runs/music-phrases
steps: 2000
batch_seconds: 48
